//! Building the caches to compare, and starting the worker on one.

use super::job::{Job, Who};
use super::launcher::Programs;
use crate::install::Install;
use crate::shell::{self, cargo, root, target_dir, tools_dir};
use crate::wheel;
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub struct Contenders {
    dir: PathBuf,
    pub ucx_version: Option<String>,
    jemalloc: Option<PathBuf>,
    cuda: Option<PathBuf>,
    python: Option<PathBuf>,
    unmodified: Option<Programs>,
}

impl Contenders {
    pub fn build(ucx: Option<PathBuf>, wanted: impl Iterator<Item = Who>) -> Result<Self> {
        let dir = target_dir().join("bench");
        let wanted: Vec<Who> = wanted.collect();
        let install = || wheel::install(&wheel::build()?, "pytorch", &dir.join("python"));
        let python = wanted.contains(&Who::Python).then(install);
        let python = python.and_then(|built| built.inspect_err(|why| eprintln!("{why:#}")).ok());
        let unmodified =
            wanted.iter().any(|who| who.is_unmodified()).then(|| Programs::build(&dir));
        let unmodified =
            unmodified.and_then(|built| built.inspect_err(|why| eprintln!("{why:#}")).ok());
        let with_gpu = wanted.iter().any(|who| who.has_gpu_features());
        let cuda = with_gpu.then(crate::gpu::cuda_standin);
        let cuda = cuda.and_then(|built| built.inspect_err(|why| eprintln!("{why:#}")).ok());
        fs::create_dir_all(&dir)?;
        if !wanted.iter().all(|who| who.is_unmodified()) {
            build_workers(&dir, with_gpu)?;
        }

        if Path::new("/usr/include/infiniband/verbs.h").exists() {
            let mut cc = Command::new("cc");
            cc.args(["-O2", "-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1"]);
            cc.arg(root().join("verbs-reg/tests/verbs/stand_in.c"));
            shell::run(cc.arg("-o").arg(dir.join("libibverbs.so.1")))?;
        }

        let is_named = ucx.is_some();
        let places = ucx.map_or_else(usual_places, |prefix| vec![prefix]);
        let found = places.iter().find_map(|prefix| Some((prefix, ucx_version(prefix)?)));
        match &found {
            Some((prefix, _)) => {
                compile(&dir, "ucx", prefix, &["-lucs", "-lucm"])?;
                compile(&dir, "unlocked", prefix, &["-lucs"])?;
            }
            None => {
                let advice = format!(
                    "no UCX was found whose rcache.h has UCS_RCACHE_FLAG_NEED_LRU_LOCK. Pass `--ucx PREFIX`, or get one:\n  \
                     micromamba create -y -p {} -c conda-forge ucx=1.22",
                    tools_dir().join("ucx").display()
                );
                anyhow::ensure!(!is_named, advice);
                eprintln!("{advice}");
            }
        }
        let jemalloc = shell::read(Command::new("cc").arg("-print-file-name=libjemalloc.so.2"))?;
        let jemalloc = Some(PathBuf::from(jemalloc.trim())).filter(|path| path.is_absolute());
        Ok(Self {
            dir,
            ucx_version: found.map(|(_, version)| version),
            jemalloc,
            cuda,
            python,
            unmodified,
        })
    }

    /// The job's figures; none if it needs something that is not installed.
    pub fn run(&self, job: &Job) -> Result<Vec<f64>> {
        if matches!(job.who, Who::Ucx | Who::Unlocked) && self.ucx_version.is_none()
            || job.jemalloc && self.jemalloc.is_none()
            || job.who == Who::RustWithCuda && self.cuda.is_none()
            || job.who == Who::Python && self.python.is_none()
        {
            return Ok(Vec::new());
        }
        if job.who.is_unmodified() {
            return self
                .unmodified
                .as_ref()
                .map_or(Ok(Vec::new()), |it| figures(&mut it.command(job)));
        }
        let mut worker = Command::new(match &self.python {
            Some(python) if job.who == Who::Python => python.clone(),
            _ => self.dir.join(if job.who.has_gpu_features() { "worker-gpu" } else { "worker" }),
        });
        worker.arg(match job.who {
            Who::Bare | Who::Stock | Who::Launched => "bare".into(),
            Who::Ucx => self.dir.join("ucx.so"),
            Who::Unlocked => self.dir.join("unlocked.so"),
            Who::C => self.dir.join("mrcache.so"),
            Who::Rust | Who::RustWithGpu | Who::RustWithCuda => "rust".into(),
            Who::Python => root().join("mrcache-python/bench.py"),
        });
        worker.args([job.options, job.workload, &job.size.to_string()]);
        worker.envs(self.jemalloc.iter().filter(|_| job.jemalloc).map(|path| ("LD_PRELOAD", path)));
        let cuda = self.cuda.iter().filter(|_| job.who == Who::RustWithCuda);
        worker.envs(cuda.map(|folder| ("LD_LIBRARY_PATH", folder)));
        figures(&mut worker)
    }
}

fn figures(worker: &mut Command) -> Result<Vec<f64>> {
    let printed = shell::read(worker)?;
    printed.lines().map(|line| line.parse().context("the worker printed no figure")).collect()
}

fn build_workers(dir: &Path, with_gpu: bool) -> Result<()> {
    let installed =
        Install { prefix: dir.join("prefix"), libraries_only: true, ..Install::default() }.run()?;
    compile(dir, "mrcache", &installed, &["-lmrcache"])?;
    for (name, features) in
        [("worker-gpu", "gpu"), ("worker", "")].into_iter().skip(usize::from(!with_gpu))
    {
        let mut build = cargo();
        shell::run(build.args(["build", "--release", "-pmrcache-bench", "--features", features]))?;
        fs::copy(target_dir().join("release/mrcache-bench"), dir.join(name))?;
    }
    Ok(())
}

fn usual_places() -> Vec<PathBuf> {
    let named = ["UCX_HOME", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    named.chain([tools_dir().join("ucx"), "/usr/local".into(), "/usr".into()]).collect()
}

/// The version of the UCX in `prefix`, if its cache has the interface that we call.
fn ucx_version(prefix: &Path) -> Option<String> {
    let header = |name: &str| fs::read_to_string(prefix.join("include").join(name)).ok();
    header("ucs/memory/rcache.h").filter(|text| text.contains("UCS_RCACHE_FLAG_NEED_LRU_LOCK"))?;
    let text = header("ucp/api/ucp_version.h")?;
    let number = |name: &str| {
        text.lines()
            .find_map(|line| Some(line.strip_prefix("#define ")?.strip_prefix(name)?.trim()))
    };
    Some(format!("{}.{}", number("UCP_API_MAJOR ")?, number("UCP_API_MINOR ")?))
}

fn compile(dir: &Path, name: &str, prefix: &Path, libraries: &[&str]) -> Result<()> {
    let lib = prefix.join("lib");
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-O2", "-shared", "-fPIC", "-isystem"])
        .arg(prefix.join("include"));
    cc.arg(root().join(format!("testing/mrcache-bench/contenders/{name}.c")))
        .arg("-o")
        .arg(dir.join(format!("{name}.so")));
    shell::run(cc.arg("-L").arg(&lib).arg(format!("-Wl,-rpath,{}", lib.display())).args(libraries))
}
