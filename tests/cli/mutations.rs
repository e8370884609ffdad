//! Configs that have been damaged at random get a plan or an error, and never a panic.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{Folder, fixtures};

/// Each family gets this many, or `$MUTATIONS`.
const MUTATIONS: u64 = 4;

fn mutate(value: &mut Value, rng: &mut Rng) {
    let odd =
        json!([null, true, 0, 1, 3, -1, 0.5, 1e308, 65537, 1u64 << 32, u64::MAX, "", "yarn", [], [0], [null], {}]);
    match value {
        Value::Object(members) if !members.is_empty() && rng.u8(..8) > 0 => {
            let index = rng.usize(..members.len());
            mutate(members.values_mut().nth(index).unwrap(), rng);
        }
        Value::Array(items) if !items.is_empty() && rng.bool() => {
            let index = rng.usize(..items.len());
            mutate(&mut items[index], rng);
        }
        Value::Number(number) if rng.bool() => {
            *value = json!(number.as_u64().unwrap_or(2) % 1000 * rng.u64(1..4) / 2 + 1)
        }
        _ => *value = rng.choice(odd.as_array().unwrap()).unwrap().clone(),
    }
}

#[test]
fn a_damaged_config_gets_a_plan_or_an_error() {
    let mutations = std::env::var("MUTATIONS").map_or(MUTATIONS, |count| count.parse().unwrap());
    for entry in std::fs::read_dir(fixtures()).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir()) {
        let family = entry.file_name().into_string().unwrap();
        let folder = Folder::new(&family);
        let sound = folder.json("config.json");
        let first = family.bytes().map(u64::from).sum::<u64>() << 16;
        for seed in first..first + mutations {
            let (mut rng, mut config) = (Rng::with_seed(seed), sound.clone());
            (0..rng.u8(1..4)).for_each(|_| mutate(&mut config, &mut rng));
            std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
            let ran = folder.run("plan", &format!("--device cpu -tp {}", rng.u8(1..4)));
            let is_clear = if ran.status == 2 { ran.err.starts_with("error: ") } else { ran.out.contains("total") };
            assert!(ran.status <= 2 && is_clear, "{family}, seed {seed}: {}{config}", ran.err);
        }
    }
}
