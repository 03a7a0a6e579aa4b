//! Making system calls fail, as a container's seccomp profile does.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// Makes a system call fail with `errno` from now on, in every thread of this process and in its
/// children. Use it inside `isolated`.
pub fn deny(call: libc::c_long, errno: i32) {
    install(call, &[], errno);
}

/// As [`deny`], but only when the argument at `index` has one of `bits` in its lower half.
pub fn deny_with_bits(call: libc::c_long, index: u32, bits: u32, errno: i32) {
    install(call, &[load(16 + 8 * index), unless(BPF_JSET, bits, 1)], errno);
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

fn unless(test: u32, value: u32, skip: usize) -> sock_filter {
    sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt: 0, jf: skip as u8, k: value }
}

fn install(call: libc::c_long, condition: &[sock_filter], errno: i32) {
    let verdict = |k| sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k };
    let choose_call = [load(0), unless(BPF_JEQ, call as u32, condition.len() + 1)];
    let verdicts = [libc::SECCOMP_RET_ERRNO | errno as u32, libc::SECCOMP_RET_ALLOW].map(verdict);
    let mut filter = [&choose_call, condition, &verdicts].concat();
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, which copies it.
    let status = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize);
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
        libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program)
    };
    assert_eq!(status, 0, "seccomp: {}", std::io::Error::last_os_error());
}
