//! Exploring a model as it stands, and then with each of its steps switched off.

use std::cell::Cell;
use std::panic::PanicHookInfo;
use std::sync::RwLock;

thread_local! {
    /// loom runs all of a model's threads on the test's own.
    static OFF: Cell<&'static str> = const { Cell::new("") };
    /// Whether the execution that is under way has passed over that step.
    static WAS_SKIPPED: Cell<bool> = const { Cell::new(false) };
}

/// loom swaps the panic hook as it goes, and a panic locks it. No child is forked during either.
static EXPLORING: RwLock<()> = RwLock::new(());

/// How a model ends with a step switched off. It is the exit status of the process that tries it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Holds,
    /// An execution that passed over the step has broken an assertion of the model, or has raced.
    Violated,
    /// Some other panic: one in the shipped code or the set-up, or a limit of loom's.
    Crashed,
}

pub(crate) fn is_off(step: &str) -> bool {
    let is_off = OFF.get() == step;
    WAS_SKIPPED.set(WAS_SKIPPED.get() || is_off);
    is_off
}

/// Checks that `model` holds, and that it needs each of `steps`.
pub(crate) fn check(model: fn(), steps: &[&'static str]) {
    let exploring = EXPLORING.read();
    explore(model);
    drop(exploring);
    expect(Outcome::Violated, steps, model);
}

#[track_caller]
fn expect(expected: Outcome, steps: &[&'static str], model: fn()) {
    let outcomes = steps.iter().map(|step| (step, without(step, model)));
    let surprises: Vec<_> = outcomes.filter(|(_, outcome)| *outcome != expected).collect();
    let _may_panic = EXPLORING.read();
    assert!(surprises.is_empty(), "with each of these steps switched off: {surprises:?}");
}

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        WAS_SKIPPED.set(false);
        model();
    });
}

/// loom cannot always unwind from a failure, so each try gets a process to end.
fn without(step: &'static str, model: fn()) -> Outcome {
    let (alone, mut status) = (EXPLORING.write(), 0);
    // SAFETY: the child only computes, and glibc's allocator works after a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            std::panic::set_hook(Box::new(|panic| _ = judge(panic).map(|it| libc::_exit(it as _))));
            OFF.set(step);
            let has_unwound = std::panic::catch_unwind(|| explore(model)).is_err();
            libc::_exit(if has_unwound { Outcome::Crashed } else { Outcome::Holds } as _);
        }
        drop(alone);
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    let is_reported = |outcome: &Outcome| status == (*outcome as i32) << 8;
    [Outcome::Holds, Outcome::Violated].into_iter().find(is_reported).unwrap_or(Outcome::Crashed)
}

/// A panic without a message is how loom ends one of its threads, and says nothing of the model.
fn judge(panic: &PanicHookInfo<'_>) -> Option<Outcome> {
    let (message, file) = (panic.payload_as_str()?, panic.location()?.file());
    let is_race = message.starts_with("Causality violation") || message.ends_with("from cell");
    let is_in_a_model = file.starts_with("testing/mrcache-model/src/")
        && !["..", "cache.rs", "surroundings.rs"].iter().any(|part| file.contains(part));
    let is_violation = is_race || is_in_a_model && message.starts_with("assertion");
    Some(if is_violation && WAS_SKIPPED.get() { Outcome::Violated } else { Outcome::Crashed })
}

#[test]
fn only_a_violation_that_follows_the_skipped_step_shows_that_it_is_needed() {
    expect(Outcome::Violated, &["step"], || assert!(!is_off("step")));
    expect(Outcome::Holds, &["step"], || drop(loom::thread::spawn(|| is_off("step")).join()));
    expect(Outcome::Crashed, &["step"], || assert!(is_off("another step")));
    expect(Outcome::Crashed, &["step"], || _ = [0][usize::from(is_off("step"))]);
}
