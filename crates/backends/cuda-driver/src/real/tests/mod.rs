//! The loader and the real queue, against a mock of NVIDIA's libraries.

mod card;
mod groups;
mod headers;
mod loading;
mod products;

use std::fmt::Debug;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use tempfile::TempDir;

use super::*;

const FILES: [&str; 4] = ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"];

/// A copy of its own for each test, so that its variables are too.
struct Mock(TempDir);

impl Mock {
    fn new() -> Self {
        static BUILT: OnceLock<Vec<u8>> = OnceLock::new();
        let mock = Self(TempDir::new().unwrap());
        fs::write(mock.path("mock.so"), BUILT.get_or_init(|| build("-DCOMPLETE"))).unwrap();
        FILES.iter().for_each(|file| symlink("mock.so", mock.path(file)).unwrap());
        mock
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn variable(&self, name: &str) -> &'static AtomicI64 {
        // SAFETY: the mock's variables are atomic longs, and it is never unloaded.
        unsafe { &**search::open(&self.path("mock.so")).unwrap().get::<*const AtomicI64>(name).unwrap() }
    }

    fn set(&self, name: &str, value: i64) -> &Self {
        self.variable(name).store(value, SeqCst);
        self
    }

    fn get(&self, name: &str) -> i64 {
        self.variable(name).load(SeqCst)
    }

    fn load_with_wheels(&self, wheels: Vec<PathBuf>) -> Result<Arc<dyn Platform>> {
        load(
            LibrarySearch { folders: vec![self.0.path().into()], wheels: wheels.into() },
            Some(self.path("cache")),
            |_| None,
        )
    }

    fn load_with_variables(&self, variables: &[(&str, &str)]) -> Result<Arc<dyn Platform>> {
        let search = LibrarySearch { folders: vec![self.0.path().into()], wheels: Vec::new().into() };
        let value = |name| variables.iter().find(|variable| variable.0 == name).map(|variable| variable.1.into());
        load(search, Some(self.path("cache")), value)
    }

    fn load(&self) -> Result<Arc<dyn Platform>> {
        self.load_with_wheels(Vec::new())
    }

    fn device(&self) -> Arc<dyn Device> {
        self.load().unwrap().open(0).unwrap()
    }
}

fn build(flag: &str) -> Vec<u8> {
    let (source, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("src/real/tests/mock.c"), TempDir::new().unwrap());
    let built = folder.path().join("mock.so");
    assert!(
        Command::new("cc").args(["-shared", "-fPIC", flag, "-o"]).arg(&built).arg(source).status().unwrap().success()
    );
    fs::read(built).unwrap()
}

#[track_caller]
fn refused<T>(result: Result<T>, words: impl IntoIterator<Item = &'static str> + Debug) {
    let Err(error) = result else { panic!("no error with {words:?}") };
    words.into_iter().for_each(|words| assert!(error.to_string().contains(words), "no `{words}` in: {error}"));
}
