//! Writes `docs/flags.md` from the parser, and checks that the file is current.

use std::path::Path;

use clap::{Arg, Command};

const REWRITE: &str = "REWRITE_DOCS=1 cargo test --bin plimsoll flag_reference";

#[test]
fn the_flag_reference_is_current() {
    let (path, page) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/flags.md"), page());
    if std::env::var_os("REWRITE_DOCS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).is_ok_and(|saved| saved == page), "docs/flags.md is stale; run `{REWRITE}`");
}

fn page() -> String {
    let mut cli = super::definition().disable_help_subcommand(true);
    cli.build();
    let commands: Vec<_> = cli.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    let serve: Vec<_> =
        flags(cli.find_subcommand("serve").unwrap()).filter(|flag| !flag.is_positional()).map(row).collect();
    let mut page = format!(
        "# Flags\n\n\
         In sizes and counts, `k`, `m`, `g` and `MB` are decimal, and `K`, `M`, `G` and `MiB` are binary. A later flag\n\
         overrides an earlier one. [Moving from vLLM](moving-from-vllm.md) covers the flags of vLLM that are not here.\n\n\
         This page is generated from the parser by `{REWRITE}`.\n"
    );
    for command in commands {
        page += &format!("\n## `plimsoll {}`\n\n{}.\n", command.get_name(), command.get_about().unwrap());
        let mut own: Vec<_> = flags(command).collect();
        if command.get_name() != "serve"
            && serve.iter().all(|shared| command.get_arguments().any(|flag| row(flag) == *shared))
        {
            page += "\nIt takes every flag of `serve`, and these.\n";
            own.retain(|flag| !serve.contains(&row(flag)));
        }
        own.sort_by_key(|flag| !flag.is_positional());
        let mut headings = vec![None];
        for heading in own.iter().map(|flag| flag.get_help_heading()) {
            if !headings.contains(&heading) {
                headings.push(heading);
            }
        }
        for heading in headings {
            if let Some(heading) = heading {
                page += &format!("\n### {heading}\n");
            }
            page += "\n| Flag | Meaning | Default |\n|---|---|---|\n";
            page.extend(own.iter().filter(|flag| flag.get_help_heading() == heading).map(|flag| row(flag)));
        }
    }
    page
}

fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !flag.is_hide_set() && flag.get_id() != "help")
}

fn row(flag: &Arg) -> String {
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let (meaning, described) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let (mut meaning, mut default) = (meaning.to_owned(), described.trim_end_matches(']').to_owned());
    if flag.get_action().takes_values() {
        // The simulated GPU exists only in builds for tests.
        let choices =
            flag.get_possible_values().into_iter().filter(|it| !it.is_hide_set() && it.get_name() != "cuda-sim");
        let choices: Vec<_> = choices.map(|choice| format!("`{}`", choice.get_name())).collect();
        if !choices.is_empty() {
            meaning += &format!("{}One of {}", if meaning.is_empty() { "" } else { ". " }, choices.join(", "));
        }
        default.extend(flag.get_default_values().iter().map(|value| format!("`{}`", value.display())));
    }
    let short = flag.get_short().map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
    let cells = [format!("{short}`{}`", flag.to_string().replace(['<', '>'], "")), meaning, default];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}
