//! Rewrites a file so that each mutant stands beside the text that it replaces, behind a switch.

use std::ops::Range;

use anyhow::Result;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Block, Expr, Pat, ReturnType, Signature};

use crate::list::Mutant;

/// Goes ahead of `src/lib.rs`, so that a `const fn` can ask the switch too.
pub const PRELUDE: &str = "#![feature(core_intrinsics, const_eval_select)] #![allow(warnings)]";

pub const LAP: u16 = u16::MAX;
pub const ENDLESS: i32 = 99;

/// Goes behind it. `MUTANT` is the number that is on. `REACHED` names a file for those that run, which
/// also gets a [`LAP`] each million switches. After `LAPS` of those the process exits with [`ENDLESS`],
/// which finds an endless loop sooner than a clock could on a busy machine.
pub const SWITCH: &str = r#"
const fn mutant(number: usize) -> bool {
    const fn in_a_constant(_: usize) -> bool { false }
    core::intrinsics::const_eval_select((number,), in_a_constant, is_on)
}
fn is_on(number: usize) -> bool {
    use std::sync::{LazyLock, atomic::{AtomicBool, AtomicU64, Ordering::Relaxed}};
    use std::{env, fs::File, io::Write};
    static ON: LazyLock<(Option<usize>, Option<File>, u64)> = LazyLock::new(|| (
        env::var("MUTANT").ok().and_then(|number| number.parse().ok()),
        env::var("REACHED").ok().and_then(|path| File::options().append(true).open(path).ok()),
        env::var("LAPS").ok().and_then(|laps| laps.parse().ok()).unwrap_or(u64::MAX),
    ));
    static SEEN: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; 1 << 16];
    if let Some(mut file) = ON.1.as_ref() && !SEEN[number].swap(true, Relaxed) {
        file.write_all(&(number as u16).to_le_bytes()).unwrap();
    }
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let calls = CALLS.load(Relaxed) + 1;
    CALLS.store(calls, Relaxed);
    if calls % (1 << 20) == 0 {
        if let Some(mut file) = ON.1.as_ref() { file.write_all(&[255; 2]).unwrap() }
        if calls >> 20 > ON.2 { std::process::exit(99) }
    }
    ON.0 == Some(number)
}
fn either<T>(on: bool, new: impl Iterator<Item = T>, old: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    new.take_while(move |_| on).chain(old.take_while(move |_| !on))
}
"#;

/// Text that goes ahead of a span, and text that goes behind it.
pub struct Switch {
    span: Range<usize>,
    ahead: String,
    behind: &'static str,
}

/// The places in a file where a switch can stand.
#[derive(Default)]
pub struct Places {
    /// Expressions that a changed operator cannot regroup beyond.
    expressions: Vec<Range<usize>>,
    /// Bodies, and whether each returns `impl Iterator`.
    functions: Vec<(Range<usize>, bool)>,
    patterns: Vec<Range<usize>>,
    constants: Vec<Range<usize>>,
}

fn has_let(expression: &Expr) -> bool {
    match expression {
        Expr::Binary(chain) => has_let(&chain.left) || has_let(&chain.right),
        other => matches!(other, Expr::Let(_)),
    }
}

impl Places {
    pub fn of(text: &str) -> Result<Self> {
        let mut places = Self::default();
        places.visit_file(&syn::parse_file(text)?);
        Ok(places)
    }

    fn function(&mut self, signature: &Signature, body: &Block) {
        let is_opaque = match &signature.output {
            ReturnType::Type(_, kind) => kind.span().source_text(),
            ReturnType::Default => None,
        };
        let is_opaque = is_opaque.is_some_and(|kind| kind.starts_with("impl Iterator"));
        self.functions.push((body.span().byte_range(), is_opaque));
    }

    fn operands(&mut self, expression: &Expr) {
        match expression {
            Expr::Binary(chain) => {
                [&chain.left, &chain.right].map(|side| self.operands(side)).into()
            }
            other => (self.visit_expr(other), ()),
        };
    }

    /// `None` if the compiler evaluates the place, so that the mutant needs a build of its own.
    pub fn switch(&self, text: &str, number: usize, mutant: &Mutant) -> Option<Switch> {
        let (at, new, on) = (&mutant.span, &mutant.new, format!("crate::mutant({number})"));
        let holds = |span: &&Range<usize>| span.start <= at.start && at.end <= span.end;
        if self.constants.iter().any(|span| holds(&span)) {
            return None;
        }
        let (span, ahead, behind) = match mutant.genre.as_str() {
            "FnValue" => match self.functions.iter().rfind(|(body, _)| holds(&body))? {
                (_, true) => (at.clone(), format!("crate::either({on}, {new}, {{"), "})"),
                _ => (at.clone(), format!("if {on} {{ return {new}; }} {{"), "}"),
            },
            "MatchArm" => {
                let end = self.patterns.iter().find(|pattern| pattern.start == at.start)?.end;
                (end..end, format!(" if !{on}"), "")
            }
            _ => {
                let span = self.expressions.iter().filter(holds).min_by_key(|span| span.len())?;
                let (left, right) = (&text[span.start..at.start], &text[at.end..span.end]);
                (span.clone(), format!("(if {on} {{ {left} {new} {right} }} else {{"), "})")
            }
        };
        Some(Switch { span, ahead, behind })
    }
}

impl Visit<'_> for Places {
    fn visit_expr(&mut self, expression: &Expr) {
        self.expressions.push(expression.span().byte_range());
        match expression {
            Expr::Binary(_) if !has_let(expression) => self.operands(expression),
            _ => visit::visit_expr(self, expression),
        }
    }

    fn visit_item_fn(&mut self, item: &syn::ItemFn) {
        self.function(&item.sig, &item.block);
        visit::visit_item_fn(self, item);
    }

    fn visit_impl_item_fn(&mut self, item: &syn::ImplItemFn) {
        self.function(&item.sig, &item.block);
        visit::visit_impl_item_fn(self, item);
    }

    fn visit_trait_item_fn(&mut self, item: &syn::TraitItemFn) {
        item.default.iter().for_each(|body| self.function(&item.sig, body));
        visit::visit_trait_item_fn(self, item);
    }

    /// An arm can be switched off only if another takes whatever is left.
    fn visit_expr_match(&mut self, choice: &syn::ExprMatch) {
        if choice.arms.iter().any(|arm| matches!(arm.pat, Pat::Wild(_)) && arm.guard.is_none()) {
            self.patterns.extend(choice.arms.iter().map(|arm| arm.pat.span().byte_range()));
        }
        visit::visit_expr_match(self, choice);
    }

    fn visit_item_const(&mut self, item: &syn::ItemConst) {
        self.constants.push(item.span().byte_range());
    }

    fn visit_impl_item_const(&mut self, item: &syn::ImplItemConst) {
        self.constants.push(item.span().byte_range());
    }

    fn visit_type(&mut self, kind: &syn::Type) {
        self.constants.push(kind.span().byte_range());
    }
}

/// Where a mutant stands in the rewritten file.
pub struct Standing {
    pub number: usize,
    /// Its own text.
    pub own: Range<usize>,
    /// That, and the original that it wraps.
    pub whole: Range<usize>,
}

pub fn rewrite(text: &str, switches: &[(usize, &Switch)]) -> (String, Vec<Standing>) {
    // At one place, the inner ones close first, and then the outer ones open. A function's own
    // mutants come first in the list, so they stay outside its only expression.
    let mut edges = Vec::new();
    for (at, (_, Switch { span, .. })) in switches.iter().enumerate() {
        let depth = (span.len() * switches.len() + switches.len() - at) as isize;
        let closing = if span.is_empty() { isize::MAX } else { isize::MIN + depth };
        edges.extend([(span.start, -depth, at, true), (span.end, closing, at, false)]);
    }
    edges.sort_unstable();
    let unplaced = |&(number, _): &(usize, _)| Standing { number, own: 0..0, whole: 0..0 };
    let mut standings: Vec<_> = switches.iter().map(unplaced).collect();
    let (mut out, mut copied) = (String::new(), 0);
    for (place, _, at, opens) in edges {
        out += &text[std::mem::replace(&mut copied, place)..place];
        let (start, standing) = (out.len(), &mut standings[at]);
        if opens {
            out += &switches[at].1.ahead;
            standing.own = start..out.len();
        } else {
            out += switches[at].1.behind;
            standing.whole = standing.own.start..out.len();
        }
    }
    (out + &text[copied..], standings)
}
