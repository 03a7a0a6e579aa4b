# The tests of hugetlb memory need a few pages. The kernel may have to compact memory to find them.
for _ in 1 2 3 4 5; do
    (($(</proc/sys/vm/nr_hugepages) < 8)) || break
    echo 8 >/proc/sys/vm/nr_hugepages
done
conda_env ucx ucx=1.22
