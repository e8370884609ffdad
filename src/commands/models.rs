//! `plimsoll models`: what is downloaded, and whether `serve` would start it here.

use std::path::PathBuf;

use clap::{Args, FromArgMatches};
use plimsoll_hub::{Download, DownloadState, HubSettings, Source};
use plimsoll_launch::local_driver;
use plimsoll_planner::{Bytes, Fix};
use plimsoll_vllm_forecast::shell_words;
use serde::Serialize;
use serde_json::json;

use crate::dry_run::{DryRun, dry_run, without_logs};
use crate::failure::{Failure, print};
use crate::flags::{DeviceFlag, EngineFlags};
use crate::start;

#[derive(Debug, Args)]
pub struct Models {
    /// The device that they should fit
    #[arg(long, value_enum, default_value_t)]
    device: DeviceFlag,
    /// The memory that they should fit, such as 4GiB [default: what is free]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Bytes>,
    /// Where models from the Hub are kept [default: Hugging Face's cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// Print the list as one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct ModelRow {
    model: String,
    bytes: u64,
    partial: bool,
    pools: Option<bool>,
    /// `None` for a model that cannot be served, or of which too little is here to tell.
    fits: Option<bool>,
    max_model_len: Option<usize>,
    /// Why `fits` is not true.
    reason: Option<String>,
    fixes: Vec<Fix>,
}

pub fn models(given: &Models) -> Result<(), Failure> {
    let defaults = EngineFlags::augment_args(clap::Command::new("serve")).get_matches_from(["serve"]);
    let mut flags = EngineFlags::from_arg_matches(&defaults).expect("no flag is required");
    (flags.device, flags.memory_limit) = (given.device, given.memory_limit);
    let (options, hub) =
        (start::options(&flags), HubSettings::from_env().with_cache(given.download_dir.clone()).offline());
    let driver = local_driver(&options, 0)?;
    let run = |name: &str| dry_run(name, Source::open_with(name, None, &hub)?, &flags, options, &*driver);
    let rows = without_logs(|| Vec::from_iter(plimsoll_hub::downloads(&hub).into_iter().map(|it| row(it, run))));
    if given.json {
        return print(format_args!("{:#}\n", json!({"models": rows})));
    } else if rows.is_empty() {
        return print("No model is downloaded. `plimsoll chat` downloads one that suits this machine.\n");
    }
    let names = Vec::from_iter(rows.iter().map(|row| row.model.escape_debug().to_string()));
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or_default();
    let place = driver.card().map_or("the CPU".into(), ToString::to_string);
    print(format_args!("{:<width$}  {:>10}  On {place}\n", "Model", "Size"))?;
    rows.iter().zip(names).try_for_each(|(row, name)| {
        // A reason may quote a stranger's config.
        let verdict = row.verdict().replace(char::is_control, " ");
        print(format_args!("{name:<width$}  {:>10}  {verdict}\n", Bytes(row.bytes)))
    })
}

fn row(Download { name, bytes, state }: Download, run: impl Fn(&str) -> Result<DryRun, Failure>) -> ModelRow {
    let row = ModelRow { model: name, bytes, partial: state == DownloadState::Partial, ..ModelRow::default() };
    if let DownloadState::Unusable(reason) = state {
        return ModelRow { reason: Some(reason), ..row };
    }
    match run(&row.model) {
        Ok(DryRun { target, ledger, refusal }) => ModelRow {
            pools: Some(target.model.graph.pools),
            fits: Some(refusal.is_none()),
            max_model_len: refusal.is_none().then_some(ledger.max_model_len),
            reason: refusal,
            fixes: ledger.fixes,
            ..row
        },
        Err(_) if row.partial => ModelRow { reason: Some("`plimsoll plan` can say whether it fits".into()), ..row },
        Err(failure) => ModelRow { reason: Some(failure.message().into()), ..row },
    }
}

impl ModelRow {
    fn verdict(&self) -> String {
        let reason = self.reason.as_deref().unwrap_or_default();
        let verdict = match (self.fits, self.max_model_len, self.fixes.first()) {
            (_, Some(tokens), _) if self.pools == Some(true) => format!("fits, to embed or score {tokens} tokens"),
            (_, Some(tokens), _) => format!("fits, with a context of {tokens} tokens"),
            (Some(_), _, Some(fix)) => format!("fits only with {}", shell_words(&fix.flags)),
            (Some(_), _, None) => format!("does not fit: {reason}"),
            (None, ..) if self.partial => reason.into(),
            (None, ..) => format!("cannot be served: {reason}"),
        };
        if self.partial { format!("partly downloaded; {verdict}") } else { verdict }
    }
}
