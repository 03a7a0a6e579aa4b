//! The command line.

use anyhow::{Context, Result, bail, ensure};

const USAGE: &str = "\
usage: rendezvous [OPTION...]                      both ends, on this machine
       rendezvous --listen HOST:PORT [OPTION...]   the receiver
       rendezvous --connect HOST:PORT [OPTION...]  the sender, which reports

  --device NAME     the RDMA device (default: the first)
  --max-size BYTES  the sender's largest message (default: 4194304)
  --messages COUNT  how many it sends of each size (default: 200)";

pub enum Role {
    Both,
    Listen(String),
    Connect(String),
}

pub struct Options {
    pub role: Role,
    pub device: Option<String>,
    pub max_size: u32,
    pub messages: u32,
}

impl Options {
    pub fn parse() -> Result<Self> {
        let mut options = Self { role: Role::Both, device: None, max_size: 4 << 20, messages: 200 };
        let mut args = std::env::args().skip(1);
        while let Some(flag) = args.next() {
            let mut value = || args.next().with_context(|| format!("{flag} needs a value"));
            let number = |text: String| text.parse().with_context(|| format!("{flag} {text}"));
            match flag.as_str() {
                "--listen" => options.role = Role::Listen(value()?),
                "--connect" => options.role = Role::Connect(value()?),
                "--device" => options.device = Some(value()?),
                "--max-size" => options.max_size = number(value()?)?,
                "--messages" => options.messages = number(value()?)?,
                "--help" | "-h" => {
                    println!("{USAGE}");
                    std::process::exit(0);
                }
                _ => bail!("unknown argument `{flag}`\n{USAGE}"),
            }
        }
        ensure!((1..=1 << 30).contains(&options.max_size), "--max-size must be from 1 to 2^30");
        ensure!(options.messages > 0, "--messages must be at least 1");
        Ok(options)
    }
}
