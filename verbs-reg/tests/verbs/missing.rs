//! A machine that lacks something says which thing.

use testkit::{in_fork, isolated, scratch_dir};
use verbs_reg::{Domain, Error};

/// Runs `body` in a child that sees no file at all.
fn with_no_files(body: impl FnOnce()) {
    let empty = scratch_dir("verbs-empty-root");
    in_fork(|| {
        // SAFETY: they concern the child alone, which has one thread.
        let may_chroot = unsafe { libc::geteuid() == 0 || libc::unshare(libc::CLONE_NEWUSER) == 0 };
        if !may_chroot {
            return testkit::skip("hiding files needs root or a user namespace");
        }
        std::os::unix::fs::chroot(empty).unwrap();
        body();
    });
}

#[test]
#[cfg(not(feature = "link"))]
#[ignore = "needs root or a user namespace"]
fn no_library() {
    isolated(|| {
        with_no_files(|| {
            let error = Domain::open_first().unwrap_err();
            assert!(matches!(error, Error::NoLibrary { .. }), "{error}");
            let text = error.to_string();
            assert!(text.contains("libibverbs.so.1") && text.contains("rdma-core"), "{text}");
        });
    });
}

#[test]
#[ignore = "needs libibverbs, and root or a user namespace"]
fn no_device() {
    isolated(|| {
        // SAFETY: its constructors have no preconditions.
        let _library = unsafe { libloading::Library::new("libibverbs.so.1") }.unwrap();
        with_no_files(|| {
            for error in [Domain::open_first(), Domain::open("mlx5_0")].map(Result::unwrap_err) {
                assert!(matches!(error, Error::NoDevice), "{error}");
                assert!(error.to_string().contains("finds no RDMA device"), "{error}");
            }
        });
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_wrong_name_is_answered_with_the_right_ones() {
    let names = verbs_reg::device_names().unwrap();
    Domain::open(&names[0]).unwrap();
    let error = Domain::open("mlx9_7").unwrap_err();
    assert!(matches!(&error, Error::UnknownDevice { known, .. } if *known == names), "{error}");
    let text = error.to_string();
    assert!(text.contains("`mlx9_7`") && text.contains(&names[0]), "{text}");
}

#[test]
fn a_null_domain_is_refused() {
    // SAFETY: null is allowed.
    assert!(matches!(unsafe { Domain::from_raw(std::ptr::null_mut()) }, Err(Error::NullDomain)));
}
