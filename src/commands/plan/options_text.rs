//! The search's options in words. The page shows the same cells.

use std::fmt::{self, Display, Formatter};

use plimsoll_advice::{SetupOption, SetupOptions};
use plimsoll_planner::{Bytes, Ceilings, Users};

use super::Planned;
use super::advice_text::{duration, money, number, spread};

/// In a longer list, only the first few options of each kind get their command.
const ALL_COMMANDS_MAX: usize = 12;
const FEW_COMMANDS: usize = 3;
/// The columns before this one hold words, and the others numbers.
pub const FIRST_NUMBER: usize = 3;
const LEGEND: &str = "Speeds are ceilings, from the cards' published rates: tokens a second for one user alone, and \
                          for all together.\nThe time to the first token is a floor.";
const COST_LEGEND: &str =
    "The cost of a million output tokens is a floor: all the users decode at the ceiling, all hour.";

/// The answer to `--gpu any` or several `--gpu`, for one model.
pub struct SearchText<'a>(pub &'a Planned);

pub struct OptionsText<'a>(pub &'a SetupOptions);

impl Display for SearchText<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Some(options) = self.0.options().filter(|it| !it.options.is_empty()) else {
            return write!(
                f,
                "No set-up of these cards holds {}. This is the largest:\n\n{}",
                demand(self.0),
                self.0.text
            );
        };
        writeln!(f, "{}, for {}\n", self.0.model.escape_debug(), demand(self.0))?;
        headlines(options).iter().try_for_each(|line| writeln!(f, "{line}"))?;
        writeln!(f, "{}", OptionsText(options))?;
        writeln!(f, "Notes on {}:", self.0.place)?;
        self.0.ledger.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

impl Display for OptionsText<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.tables(f)?;
        writeln!(f, "\n{}", legend(self.0, true))?;
        let most = if self.0.options.len() > ALL_COMMANDS_MAX { FEW_COMMANDS } else { ALL_COMMANDS_MAX };
        let (mut next, mut commands) = (1, Vec::new());
        for (_, options) in groups(self.0) {
            let numbered = options.iter().zip(next..).take(most);
            commands.extend(numbered.filter_map(|(option, number)| Some((number, option.serve.as_ref()?))));
            next += options.len();
        }
        if !commands.is_empty() {
            let all = self.0.options.iter().filter(|option| option.serve.is_some()).count();
            let others = if commands.len() < all { " (--json and --html have them all)" } else { "" };
            writeln!(f, "\nThe commands{others}:")?;
        }
        for (number, serve) in commands {
            writeln!(f, "{number:>4}  {}", serve.command)?;
            serve.how.iter().try_for_each(|how| writeln!(f, "        {how}"))?;
        }
        Ok(())
    }
}

impl OptionsText<'_> {
    pub fn tables(&self, f: &mut Formatter) -> fmt::Result {
        let (columns, mut number) = (columns(self.0), 0);
        let all: Vec<Vec<String>> = self.0.options.iter().map(|option| cells(self.0, option)).collect();
        let width =
            |column: usize| all.iter().map(|row| row[column].chars().count()).fold(columns[column].len(), usize::max);
        let line = |label: String, cells: &[String]| {
            let padded = cells.iter().enumerate().map(|(column, cell)| match width(column) {
                width if column < FIRST_NUMBER => format!("  {cell:width$}"),
                width => format!("  {cell:>width$}"),
            });
            format!("{label:>4}{}", String::from_iter(padded))
        };
        for (heading, options) in groups(self.0) {
            writeln!(f, "\n{heading}:\n{}", line(String::new(), &Vec::from_iter(columns.iter().map(|&it| it.into()))))?;
            for option in options {
                number += 1;
                let remark = remark(option).map(|remark| format!("  {remark}")).unwrap_or_default();
                writeln!(f, "{}{remark}", line(number.to_string(), &cells(self.0, option)))?;
            }
        }
        without_option(self.0).iter().try_for_each(|line| writeln!(f, "\n{line}"))
    }
}

/// As in "50 users of 16000 tokens".
pub fn demand(planned: &Planned) -> String {
    let (count, typical_len) =
        (planned.advice.headcount.asked, planned.advice.capacity.as_ref().and_then(|it| it.typical_len));
    let context = planned.options().map_or(planned.ledger.max_model_len, |options| options.context);
    Users { count, typical_len, replicas: 1 }.words(context)
}

pub fn headlines(options: &SetupOptions) -> Vec<String> {
    let Some(best) = options.best() else { return Vec::new() };
    let exact = if best.lossy { "" } else { " with the checkpoint's own answers" };
    let mut lines = vec![match best.cost {
        Some(cost) => format!("The cheapest{exact}: {}, at {} an hour.", name(best), money(cost.per_hour)),
        None => format!("The least memory{exact}: {}.", name(best)),
    }];
    if let Some(cheapest) = options.cheapest_for_tokens() {
        let cost = money(cheapest.cost.and_then(|cost| cost.per_million_output_tokens).unwrap_or_default());
        lines.push(format!("The cheapest for a million output tokens: {}, at {cost} or more.", name(cheapest)));
    }
    lines.extend(options.lossy_alternative().map(|first| match first.cost {
        Some(cost) => format!("At some cost in accuracy: {}, at {} an hour.", name(first), money(cost.per_hour)),
        None => format!("At some cost in accuracy: {}.", name(first)),
    }));
    lines
}

/// Those that keep the checkpoint's answers, and then the others, each under its heading.
pub fn groups(options: &SetupOptions) -> impl Iterator<Item = (String, Vec<&SetupOption>)> {
    let order = if is_priced(options) { "by cost" } else { "by total memory" };
    let group = move |(lossy, kind)| {
        (format!("{kind}, {order}"), Vec::from_iter(options.options.iter().filter(|option| option.lossy == lossy)))
    };
    [(false, "With the checkpoint's own answers"), (true, "Lossy")].into_iter().map(group).filter(|it| !it.1.is_empty())
}

pub fn columns(options: &SetupOptions) -> Vec<&'static str> {
    const ALL: [&str; 10] =
        ["cards", "split", "types", "memory", "holds", "one user", "all users", "first token", "an hour", "a million"];
    shown(options, ALL).collect()
}

/// From an entry for each column that there can be.
fn shown<T>(options: &SetupOptions, all: [T; 10]) -> impl Iterator<Item = T> {
    let (generates, priced) = (!options.pools, is_priced(options));
    let kept = [[true; 4], [generates; 4]].into_iter().flatten().chain([priced, priced && generates]);
    all.into_iter().zip(kept).filter_map(|(entry, is_kept)| is_kept.then_some(entry))
}

pub fn cells(options: &SetupOptions, option: &SetupOption) -> Vec<String> {
    let speed = |figure: fn(Ceilings) -> Option<String>| option.speed.and_then(figure);
    let cells = [
        Some(format!("{} x {}", option.cards, option.gpu)),
        Some(spread(option.parallelism)).filter(|flags| !flags.is_empty()),
        Some(types(option).unwrap_or("as stored".into())),
        Some(Bytes(option.memory_bytes).to_string()),
        Some(option.users_held.to_string()),
        speed(|it| Some(number(it.decode_ceiling_tokens_per_second))),
        speed(|it| it.throughput_ceiling_tokens_per_second.map(number)),
        speed(|it| it.first_token_floor_seconds.map(duration)),
        option.cost.map(|cost| money(cost.per_hour)),
        option.cost.and_then(|cost| cost.per_million_output_tokens).map(money),
    ];
    shown(options, cells).map(|cell| cell.unwrap_or("-".into())).collect()
}

pub fn remark(option: &SetupOption) -> Option<&'static str> {
    (!option.gpu_supported).then_some("not supported").or(option.close.then_some("close"))
}

/// Several models share one legend, which can name no length.
pub fn legend(options: &SetupOptions, with_length: bool) -> String {
    let speed = options.options.iter().find_map(|option| option.speed);
    let speed =
        speed.map(|it| if with_length { format!("{LEGEND} All are for {} tokens.", it.length) } else { LEGEND.into() });
    let cost = (speed.is_some() && is_priced(options)).then(|| COST_LEGEND.into());
    let none = speed.is_none().then(|| "There are no ceilings on speed for this model on these cards.".into());
    Vec::from_iter([speed, cost, none].into_iter().flatten()).join("\n")
}

pub fn without_option(options: &SetupOptions) -> Option<String> {
    let cards = &options.cards_without_option;
    (!cards.is_empty()).then(|| format!("These cards have no option: {}.", cards.join(", ")))
}

pub fn name(option: &SetupOption) -> String {
    format!(
        "{} x {}{}",
        option.cards,
        option.gpu,
        types(option).map(|types| format!(" with {types}")).unwrap_or_default()
    )
}

fn types(option: &SetupOption) -> Option<String> {
    let weights = (option.quantization != "none").then(|| format!("{} weights", option.quantization));
    let cache = (option.kv_cache_dtype != "auto").then(|| format!("{} cache", option.kv_cache_dtype));
    weights.into_iter().chain(cache).reduce(|weights, cache| format!("{weights}, {cache}"))
}

fn is_priced(options: &SetupOptions) -> bool {
    options.options.iter().any(|option| option.cost.is_some())
}
