//! The example of another vendor's device.

use std::process::Command;

#[test]
fn both_ways_cache_the_memory_and_notice_its_free() {
    // `cargo test` builds the examples beside the tests.
    let path = std::env::current_exe().unwrap().with_file_name("../examples/other_device");
    let text = testkit::run(&mut Command::new(path));
    assert_eq!(text.matches("2 hits, 2 misses").count(), 2, "{text}");
    assert_eq!(text.matches("of kind-3 device memory").count(), 4, "{text}");
}
