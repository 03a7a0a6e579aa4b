//! The grammar of the options.

use mrcache::{Config, ErrorKind, Source};
use testkit::{isolated, isolated_with};

fn value(config: &Config, key: &str) -> (String, Source) {
    let setting = config.settings().find(|setting| setting.key() == key).unwrap();
    (setting.value().to_string(), setting.source())
}

const GOOD: &[(&str, &str, &str)] = &[
    ("max_bytes=512M", "max_bytes", "512MiB"),
    ("max_bytes=4G", "max_bytes", "4GiB"),
    ("MAX_BYTES = 4GiB", "max_bytes", "4GiB"),
    ("max bytes=4 gb", "max_bytes", "4GiB"),
    ("max-bytes=1.5g", "max_bytes", "1536MiB"),
    ("max_bytes=.5k", "max_bytes", "512"),
    ("max_bytes=1000 B", "max_bytes", "1000"),
    ("max_bytes=1 048 576", "max_bytes", "1MiB"),
    ("max_bytes=2_048 MB", "max_bytes", "2GiB"),
    ("max_bytes=\"4G\"", "max_bytes", "4GiB"),
    ("\u{feff}max_bytes='4096 bytes'", "max_bytes", "4KiB"),
    ("strict=on; max_entries=16 384;", "max_entries", "16384"),
    ("strict=on\r\nmax_entries=3\r\n", "max_entries", "3"),
    ("max_bytes=0", "max_bytes", "0"),
    ("max_bytes=INF\r\n", "max_bytes", "inf"),
    (" , max_entries=1,max_entries=7,", "max_entries", "7"),
    ("max_entries=inf", "max_entries", "inf"),
    ("Strict=ON", "strict", "on"),
    ("background=\u{a0}false", "background", "off"),
    ("monitors = Manual + manual", "monitors", "manual"),
    ("monitors=NONE", "monitors", "none"),
];

#[test]
fn values_are_read_as_people_type_them() {
    for (options, key, expected) in GOOD {
        let config = Config::default().with_options(options).unwrap();
        assert_eq!(value(&config, key), (expected.to_string(), Source::Code), "{options}");
    }
}

#[test]
fn a_bad_option_is_named_with_what_is_allowed() {
    for (options, named, allowed) in [
        ("max_byte=1", "max_byte", "max_entries"),
        ("strict", "strict", "key=value"),
        ("max_bytes=1,5g", "5g", "key=value"),
        ("max_size=1", "max_size", "is `max_bytes` meant?"),
        ("max_bytes=1 5G", "1 5G", "1.5g"),
        ("max_bytes=1. 5G", "1. 5G", "1.5g"),
        ("max_bytes=1 .5G", "1 .5G", "1.5g"),
        ("max_entries=10 24", "10 24", "whole number"),
        ("max_entries=1024 512", "1024 512", "whole number"),
        ("max_bytes=4X", "4X", "4GiB"),
        ("max_bytes=-1", "-1", "inf"),
        ("max_bytes=1.5", "1.5", "byte count"),
        ("max_bytes=g", "max_bytes", "byte count"),
        ("max_bytes=infb", "infb", "byte count"),
        ("max_bytes=1.2.3g", "1.2.3g", "byte count"),
        ("max_bytes=99999999999T", "99999999999T", "inf"),
        ("max_bytes=", "max_bytes", "inf"),
        ("max_entries=1k", "1k", "whole number"),
        ("max_entries=+3", "+3", "whole number"),
        ("strict=maybe", "maybe", "`on`"),
        ("monitors=hooks", "hooks", "manual"),
        ("monitors=auto+manual", "auto+manual", "joined by"),
        ("monitors=manual+", "manual+", "joined by"),
    ] {
        let error = Config::default().with_options(options).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::BadOption && text.contains(named) && text.contains(allowed),
            "{text}"
        );
    }
    let text = Config::default().with_options(&"x".repeat(1 << 20)).unwrap_err().to_string();
    assert!(text.len() < 300);
}

#[test]
fn code_overrides_the_environment_which_overrides_the_defaults() {
    let variables =
        [("MRCACHE_MAX_BYTES", "2 G"), ("MRCACHE_MAX_ENTRIES", "5"), ("MRCACHE_STRICT", "")];
    isolated_with(
        |child| _ = child.envs(variables),
        || {
            let config = Config::from_env().unwrap().with_max_entries(6);
            assert_eq!(value(&config, "max_bytes"), ("2GiB".into(), Source::Environment));
            assert_eq!(value(&config, "max_entries"), ("6".into(), Source::Code));
            assert_eq!(value(&config, "strict"), ("off".into(), Source::Default));
        },
    );
}

#[test]
fn a_librarys_defaults_rank_below_the_users_variables() {
    isolated(|| {
        let users = with_variable("MRCACHE_MAX_BYTES", "2G").unwrap().with_strict(false);
        let config = users.clone().with_options("max_bytes?=1G, Max Entries ?= 7, strict ? = on");
        let config = config.unwrap();
        assert_eq!(value(&config, "max_bytes"), ("2GiB".into(), Source::Environment));
        assert_eq!(value(&config, "max_entries"), ("7".into(), Source::Code));
        assert_eq!(value(&config, "strict").0, "off");
        for (bad, named) in [("max_bytes?=lots", "lots"), ("max_byte?=1", "`max_bytes` meant")] {
            assert!(users.clone().with_options(bad).unwrap_err().to_string().contains(named));
        }
    });
}

/// What `from_env` makes of one variable.
fn with_variable(name: &str, value: &str) -> Result<Config, String> {
    // SAFETY: no other thread of the test's own process reads the environment.
    unsafe {
        std::env::set_var(name, value);
        let config = Config::from_env().map_err(|error| error.to_string());
        std::env::remove_var(name);
        config
    }
}

#[test]
fn a_variable_of_a_build_system_or_a_module_file_is_no_option() {
    isolated(|| {
        let names = "ROOT HOME DIR PREFIX PATH VERSION BIN LIB LIBS INC INCLUDE INCLUDE_DIR CFLAGS \
            LDFLAGS LIBRARY LIBRARIES FOUND STATIC SCRIPT MAX_VERSION MODULE ROOT_DIR SRC";
        let mut variables: Vec<_> = names.split(' ').map(|name| (name, "1")).collect();
        variables.extend([("STRICT_CFLAGS", "-Wall"), ("MONITORS_DIR", "/opt/monitors")]);
        variables.extend([("FORT", "gfortran"), ("WORK", "build")]);
        for (name, value) in variables {
            let config = with_variable(&format!("MRCACHE_{name}"), value).unwrap();
            assert!(config.settings().all(|setting| setting.source() == Source::Default));
        }
    });
}

#[test]
fn a_misspelt_variable_is_an_error_that_names_the_key() {
    isolated(|| {
        for (name, key) in [
            ("MRCACHE_MAXSIZE", "max_bytes"),
            ("MRCACHE_MAX_BYTE", "max_bytes"),
            ("MRCACHE_MAX_BTYES", "max_bytes"),
            ("MRCACHE_MAX_ENTRY", "max_entries"),
            ("MRCACHE_MAX_ENTIRES", "max_entries"),
            ("MRCACHE_MONITOR", "monitors"),
            ("MRCACHE_STIRCT", "strict"),
            ("MRCACHE_STRICT_MODE", "strict"),
            ("MRCACHE_BACKROUND", "background"),
        ] {
            let text = with_variable(name, "1").unwrap_err();
            assert!(text.contains(name) && text.contains(&format!("`{key}` meant")), "{text}");
        }
        assert!(with_variable("MRCACHE_FROK", "unpin").unwrap_err().contains("`fork` meant"));
    });
}

#[test]
fn a_comma_in_a_variable_parts_thousands_unless_it_could_be_a_decimal_one() {
    isolated(|| {
        let config = with_variable("MRCACHE_MAX_ENTRIES", "20,000").unwrap();
        assert_eq!(value(&config, "max_entries").0, "20000");
        for size in ["1,5G", "1,500G", "1,5"] {
            assert!(with_variable("MRCACHE_MAX_BYTES", size).unwrap_err().contains(size));
        }
    });
}

#[test]
fn mutated_options_are_refused_or_survive_being_written_out() {
    let mut rng = fastrand::Rng::with_seed(1);
    let alphabet: Vec<char> = "0123456789.,=+- _kKgGibinf\0é\u{212a}".chars().collect();
    let base = Config::default().with_max_bytes(1);
    let mut accepted = 0;
    for _ in 0..50_000 {
        let mut text: Vec<char> = GOOD[rng.usize(..GOOD.len())].0.chars().collect();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..=text.len());
            let new = vec![alphabet[rng.usize(..alphabet.len())]; [0, 1, 1, 40][rng.usize(..4)]];
            text.splice(at..text.len().min(at + rng.usize(..2)), new);
        }
        let text = String::from_iter(text);
        if let Ok(config) = base.clone().with_options(&text) {
            let written = config.to_string();
            assert_eq!(base.clone().with_options(&written).unwrap().to_string(), written, "{text}");
            accepted += 1;
        }
    }
    assert!(accepted > 1000);
}
