/* Memory that the dynamic loader maps and unmaps. */
char buffer[1 << 18];
