#!/busybox sh
# The guest's first process. If it exits early the kernel panics, and the console says why.
set -e
/busybox mkdir -p /bin /dev /proc /host /changes /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o trans=virtio,version=9p2000.L,ro,msize=512000,cache=loose host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
mount -t tmpfs shm /new/dev/shm
mount -t tmpfs run /new/run
cp /job /new/run/job

hostname localhost
ip link set lo up
ip addr add 192.0.2.1/24 dev dummy0
ip link set dummy0 up
chroot /new /usr/bin/rdma link add rxe0 type rxe netdev dummy0 || {
    echo "error: no Soft-RoCE device; is iproute2 installed on the host?"
    exit 1
}
chmod 666 /dev/infiniband/*

# The job writes to pipes, as it would in CI, and the ports pass its bytes on unchanged.
exec 3>/dev/ttyS1 4>/dev/ttyS2
stty raw <&3
stty raw <&4
mkfifo /out /err
cat /out >&3 &
copiers=$!
cat /err >&4 &
copiers="$copiers $!"
set +e
env -i TMPDIR=/run /bin/chroot /new /bin/sh /run/job </dev/null >/out 2>/err 3>&- 4>&-
status=$?

# What the job left running would hold the pipes open.
for process in /proc/[0-9]*; do
    [ "$process/root" -ef /new ] && kill -9 "${process#/proc/}"
done
# shellcheck disable=SC2086
wait $copiers
# The last close of a port waits until all is sent.
exec 3>&- 4>&-
echo $status >/dev/ttyS3
poweroff -f
