#![no_main]

#[path = "../../tests/relay/parsers.rs"]
mod parsers;

// `PARSER` names the one to fuzz. Without it, the first byte of each input picks one.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    static CHOSEN: std::sync::LazyLock<Option<String>> = std::sync::LazyLock::new(|| std::env::var("PARSER").ok());
    let Some((first, rest)) = data.split_first() else { return };
    match CHOSEN.as_deref() {
        Some(chosen) => parsers::PARSERS.iter().find(|(name, ..)| *name == chosen).expect("no such parser").1(data),
        None => parsers::PARSERS[usize::from(*first) % parsers::PARSERS.len()].1(rest),
    }
});
