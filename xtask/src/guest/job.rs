//! What the guest is to run, as a shell script.

use crate::shell::{self, cargo};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

/// Of the caller's environment, the guest gets the variables with these names or prefixes.
const NAMES: &[&str] = &["CI", "HOME", "PATH", "XDG_CACHE_HOME"];
const PREFIXES: &[&str] = &["MRCACHE_", "RUST_", "TESTKIT_"];

pub struct Job {
    pub script: String,
}

impl Job {
    pub fn command(command: &Command) -> Result<Self> {
        Ok(Self { script: line(command)? })
    }

    /// Builds what `cargo test CARGO_ARGS` would run. The job fails if any of it does.
    pub fn tests(cargo_args: &[String], test_args: &[String]) -> Result<Self> {
        let build = ["test", "--no-run", "--message-format=json-render-diagnostics"];
        let messages = shell::read(cargo().args(build).args(cargo_args))?;
        let mut runs = String::new();
        for message in messages.lines() {
            // Examples and programs are built too, but not with the test profile.
            let is_test = message.contains(r#""test":true},"features""#);
            if let (true, Some(program), Some(manifest)) =
                (is_test, field(message, "executable"), field(message, "manifest_path"))
            {
                let mut test = Command::new(program);
                if !test_args.iter().any(|arg| arg == "--ignored" || arg == "--include-ignored") {
                    test.arg("--include-ignored");
                }
                test.args(test_args);
                test.current_dir(Path::new(manifest).with_file_name(""));
                runs += &format!("echo {}\n{} || status=$?\n", quote(program)?, line(&test)?);
            }
        }
        ensure!(!runs.is_empty(), "cargo built no test");
        Ok(Self { script: format!("status=0\n{runs}exit $status") })
    }
}

/// A string in one of cargo's JSON messages.
fn field<'a>(message: &'a str, name: &str) -> Option<&'a str> {
    message.split_once(&format!(r#""{name}":""#))?.1.split('"').next()
}

/// One line of shell that runs `command` in its directory, with its variables.
fn line(command: &Command) -> Result<String> {
    let is_passed =
        |name: &str| NAMES.contains(&name) || PREFIXES.iter().any(|start| name.starts_with(start));
    let mut variables: BTreeMap<_, _> =
        env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed)).collect();
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(name),
        };
    }
    let dir = env::current_dir()?.join(command.get_current_dir().unwrap_or(Path::new("")));
    let mut line = format!("(cd {} && exec /usr/bin/env", quote(dir)?);
    for (name, value) in variables {
        line += &format!(" {}={}", quote(name)?, quote(value)?);
    }
    for word in [command.get_program()].into_iter().chain(command.get_args()) {
        line += &format!(" {}", quote(word)?);
    }
    Ok(line + ")")
}

fn quote(word: impl AsRef<OsStr>) -> Result<String> {
    let word = word.as_ref();
    let text = word.to_str().with_context(|| format!("{word:?} is not UTF-8"))?;
    Ok(format!("'{}'", text.replace('\'', r"'\''")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shell_sees_the_words_the_directory_and_the_variables_unchanged() {
        let awkward = "it's \"$HOME\" `id` \\ *\n;";
        let mut command = Command::new("sh");
        command.args(["-c", r#"printf '%s|%s|%s' "$0" "$WORD" "$PWD"; exit 42"#, awkward]);
        command.env("WORD", awkward).current_dir("/usr");
        let script = Job::command(&command).unwrap().script;
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{awkward}|{awkward}|/usr"));
        assert_eq!(output.status.code(), Some(42));
    }
}
