/* Memory that goes away with dlclose. */
_Alignas(4096) char buffer[4096];
