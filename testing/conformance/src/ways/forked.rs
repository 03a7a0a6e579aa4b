//! Forks. The cache deals with them itself, so these hold with no monitor too.

use crate::child::fork;
use crate::outcome::{Attempt, Outcome, require};
use crate::route::Route;
use crate::span::Span;
use crate::trial::Trial;
use crate::way::{Sign, Way};
use mrcache::ErrorKind;
use std::io::{self, Read};
use std::process::Command;

/// A fork made inline runs no `pthread_atfork` handler.
const FORKS: &[Route] = &[Route::Libc, Route::Inline];

pub(super) const WAYS: &[Way] = &[
    Way::new("fork-child", "a request in the child", in_the_child).by(FORKS).sign(Sign::NotNeeded),
    Way::new("fork-parent", "a request in the parent, while the child lives", |trial| {
        let primed = trial.prime(Span::anonymous()?)?;
        let (mut reader, writer) = io::pipe()?;
        let mut writer = Some(writer);
        let child = fork(trial.route, || {
            drop(writer.take());
            Ok(reader.read(&mut [0]).map(drop)?)
        })?;
        let outcome = primed.verdict_unchanged();
        drop(writer);
        child.wait().and(outcome)
    })
    .by(FORKS)
    .sign(Sign::NotNeeded),
    Way::new("fork-close", "the same, after the child drops handles and the cache", child_closes)
        .by(FORKS)
        .sign(Sign::NotNeeded),
    Way::new("spawn", "a request after `posix_spawn`", |trial| {
        let primed = trial.prime(Span::anonymous()?)?;
        require(Command::new("/bin/true").status()?.success(), "a program runs")?;
        primed.verdict_unchanged()
    })
    .by_libc()
    .sign(Sign::NotNeeded),
    Way::new("fork-dontneed", "`MADV_DONTNEED` in the parent, after a fork", |trial| {
        let span = Span::anonymous()?;
        let primed = trial.prime(span)?;
        fork(Route::Libc, || use_in_child(trial, span))?.wait()?;
        span.advise(trial.route, libc::MADV_DONTNEED)?;
        primed.verdict()
    })
    .by(FORKS)
    .after_a_fork(),
];

/// Either the child gets pins of its own, or it is told that it has forked.
fn use_in_child(trial: &Trial, span: Span) -> Attempt<()> {
    match trial.subject().acquire(span) {
        Err(error) if error.kind() == ErrorKind::Forked => Ok(()),
        pin => require(pin?.is_fresh(span), "the child's request is fresh"),
    }
}

fn in_the_child(trial: &mut Trial) -> Attempt {
    let span = Span::anonymous()?;
    let primed = trial.prime(span)?;
    let held = trial.subject().acquire(span)?;
    let in_child = || {
        require(held.is_retired(), "an inherited handle is retired")?;
        use_in_child(trial, span)?;
        if trial.set.watches() {
            // The monitors have to start again for this.
            span.advise(Route::Libc, libc::MADV_DONTNEED)?;
            use_in_child(trial, span)?;
        }
        Ok(())
    };
    fork(trial.route, in_child)?.wait()?;
    Ok(if primed.is_cached { Outcome::Fresh } else { Outcome::Uncached })
}

fn child_closes(trial: &mut Trial) -> Attempt {
    let (span, other) = (Span::anonymous()?, Span::anonymous()?);
    let primed = trial.prime(span)?;
    let mut held = Some(trial.subject().acquire(other)?);
    let in_child = || {
        drop(held.take());
        use_in_child(trial, other)?;
        span.unmap(Route::Libc)?;
        // SAFETY: the child exits next, so the original is never used or dropped.
        unsafe { std::ptr::read(trial) }.close();
        Ok(())
    };
    fork(trial.route, in_child)?.wait()?;
    require(held.is_some_and(|held| held.is_fresh(other)), "the parent's handle still works")?;
    primed.verdict_unchanged()
}
