//! One member of a selector: a wildcard filter that covers it and, where that is not exact, regular expressions.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind, meta::Regex};
use regex_syntax::hir::literal::Extractor;
use regex_syntax::hir::{Dot, Hir, HirKind, Look};

use super::{Filter, java_regex, path};

const MAX_PROGRAM_BYTES: usize = 1 << 20;

/// Which paths count, relative to those that the expression itself matches.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Itself,
    Descendants,
    Both,
}

#[derive(Clone)]
pub struct Pattern {
    cover: Filter,
    precise: Option<Arc<Precise>>,
}

struct Precise {
    text: String,
    /// Every match starts with this.
    start: String,
    test: Test,
}

enum Test {
    /// An expression for each level that the cover leaves wild.
    Levels(Vec<(usize, Regex)>),
    Whole {
        regex: Regex,
        hir: Hir,
        reach: Reach,
    },
}

impl Pattern {
    /// The `?` form. `text` is the selector as written.
    pub(super) fn by_level(text: &str, body: &str, reach: Reach) -> Result<Self, String> {
        let mut levels = Vec::new();
        let (mut tests, mut start) = (Vec::new(), String::new());
        for (i, level) in body.split('/').enumerate() {
            if level.is_empty() {
                return Err("it has an empty level; remove the extra `/`".into());
            }
            let hir = java_regex::parse(level)?;
            if i == 0 {
                start = start_of(&hir);
            }
            let literal = literal_of(&hir).filter(|text| !text.contains('/'));
            if literal.is_none() && !matches_anything(&hir) {
                tests.push((i, compile(&hir)?));
            }
            levels.push(literal);
        }
        levels.extend((reach == Reach::Descendants).then_some(None));
        let cover = Filter::new(levels.iter().map(Option::as_deref), reach != Reach::Itself);
        if cover.depth() < levels.len() {
            return Err(format!("an expression may stand only in the first {} levels", Filter::WILD_LEVELS));
        }
        let precise =
            (!tests.is_empty()).then(|| Arc::new(Precise { text: text.into(), start, test: Test::Levels(tests) }));
        Ok(Self { cover, precise })
    }

    /// The `*` form.
    pub(super) fn by_path(text: &str, body: &str, reach: Reach) -> Result<Self, String> {
        let hir = java_regex::parse(body)?;
        if let Some(literal) = literal_of(&hir).filter(|literal| literal.split('/').count() < Filter::WILD_LEVELS) {
            let levels = literal.split('/').map(Some).chain((reach == Reach::Descendants).then_some(None));
            return Ok(Filter::new(levels, reach != Reach::Itself).into());
        }
        let start = start_of(&hir);
        let whole_levels = &start[..start.rfind('/').map_or(0, |slash| slash + 1)];
        let cover = Filter::new(whole_levels.split_terminator('/').map(Some).chain([None]), true);
        let test = Test::Whole { regex: compile(&hir)?, hir, reach };
        Ok(Self { cover, precise: Some(Arc::new(Precise { text: text.into(), start, test })) })
    }

    /// The narrowest wildcard filter that matches everything this pattern does.
    pub fn cover(&self) -> &Filter {
        &self.cover
    }

    /// Whether the pattern is narrower than its cover.
    pub fn has_regex(&self) -> bool {
        self.precise.is_some()
    }

    pub fn as_path(&self) -> Option<&str> {
        self.cover.as_path()
    }

    pub fn matches(&self, path: &str) -> bool {
        self.cover.matches(path) && self.refines_to(path)
    }

    /// A server's own topics cross only where a pattern spells them out.
    pub fn may_cross(&self, path: &str) -> bool {
        !path::is_system(path) || path::is_system(self.cover.prefix()) || self.redis_start().is_some()
    }

    /// How an expression starts, if that is as Redis's own channels do. Their first level varies, so it takes one.
    pub fn redis_start(&self) -> Option<&str> {
        self.precise.as_ref().map(|precise| precise.start.as_str()).filter(|start| start.starts_with("__"))
    }

    /// As `matches`, for a path that the cover is known to match.
    pub(super) fn refines_to(&self, path: &str) -> bool {
        match self.precise.as_deref().map(|precise| &precise.test) {
            None => true,
            Some(Test::Levels(tests)) => {
                tests.iter().all(|(i, regex)| path.split('/').nth(*i).is_some_and(|level| regex.is_match(level)))
            }
            Some(Test::Whole { regex, reach, .. }) => {
                (*reach != Reach::Descendants && regex.is_match(path))
                    || (*reach != Reach::Itself && path.match_indices('/').any(|(end, _)| regex.is_match(&path[..end])))
            }
        }
    }

    /// The cover cut down to `region`, or `None` if the pattern can match nothing there.
    pub fn cut_to(&self, region: &Filter) -> Option<Filter> {
        let cut = self.cover.intersect(region)?;
        let possible = match self.precise.as_deref().map(|precise| &precise.test) {
            None => true,
            Some(Test::Levels(tests)) => {
                tests.iter().all(|(i, regex)| cut.levels().nth(*i).flatten().is_none_or(|level| regex.is_match(level)))
            }
            Some(Test::Whole { hir, .. }) => {
                let stem = cut.prefix().trim_end_matches('/');
                let below = format!("{stem}/");
                stem.is_empty() || self.refines_to(stem) || self.refines_to(&below) || can_continue(hir, &below)
            }
        };
        possible.then_some(cut)
    }

    fn key(&self) -> (&Filter, Option<&str>) {
        (&self.cover, self.precise.as_ref().map(|precise| precise.text.as_str()))
    }
}

fn start_of(hir: &Hir) -> String {
    let prefixes = Extractor::new().limit_literal_len(path::MAX_BYTES).extract(hir);
    String::from_utf8_lossy(prefixes.longest_common_prefix().unwrap_or_default()).into()
}

fn literal_of(hir: &Hir) -> Option<String> {
    match hir.kind() {
        HirKind::Empty => Some(String::new()),
        HirKind::Literal(literal) => String::from_utf8(literal.0.to_vec()).ok(),
        HirKind::Capture(group) => literal_of(&group.sub),
        _ => None,
    }
}

fn matches_anything(hir: &Hir) -> bool {
    matches!(hir.kind(), HirKind::Repetition(r) if r.min == 0 && r.max.is_none() && *r.sub == Hir::dot(Dot::AnyChar))
}

fn compile(hir: &Hir) -> Result<Regex, String> {
    let whole = Hir::concat(vec![Hir::look(Look::Start), hir.clone(), Hir::look(Look::End)]);
    let config = Regex::config()
        .nfa_size_limit(Some(MAX_PROGRAM_BYTES))
        .hybrid_cache_capacity(MAX_PROGRAM_BYTES / 4)
        .which_captures(thompson::WhichCaptures::Implicit);
    let built = Regex::builder().configure(config).build_from_hir(&whole);
    built.map_err(|_| "the regular expression is too large; use smaller repetition counts".into())
}

/// Whether some text that starts with `prefix` can match. In doubt, it can.
fn can_continue(hir: &Hir, prefix: &str) -> bool {
    let walk = || {
        let config = thompson::Config::new().which_captures(thompson::WhichCaptures::None);
        let whole = Hir::concat(vec![hir.clone(), Hir::look(Look::End)]);
        let nfa = thompson::Compiler::new().configure(config).build_from_hir(&whole).ok()?;
        let dfa = DFA::builder().configure(DFA::config().match_kind(MatchKind::All)).build_from_nfa(nfa).ok()?;
        let mut cache = dfa.create_cache();
        let start = dfa.start_state(&mut cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
        prefix.bytes().try_fold(start, |state, byte| dfa.next_state(&mut cache, state, byte).ok())
    };
    walk().is_none_or(|state| !state.is_dead())
}

impl From<Filter> for Pattern {
    fn from(cover: Filter) -> Self {
        Self { cover, precise: None }
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// Writes a selector that reads back as the same pattern.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.precise {
            Some(precise) => f.write_str(&precise.text),
            None => self.cover.fmt(f),
        }
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
