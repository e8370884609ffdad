//! Putting the engine to sleep, with all its models, and waking it.

/// Called once, on the engine's thread. It is dropped instead if the engine stops first.
pub type SleepReply = Box<dyn FnOnce(Result<(), String>) + Send>;

/// Orders are carried out one after another.
pub trait Sleep: Send + Sync {
    /// Unless it `frees_memory`, the engine only pauses.
    fn sleep(&self, frees_memory: bool, mode: SleepMode, reply: SleepReply);

    /// Loads the models that were resident. After an error, the engine is still asleep and holds none of that memory,
    /// unless only some models' files were at fault.
    fn wake(&self, reply: SleepReply);

    fn wakefulness(&self) -> Wakefulness;
}

/// What becomes of the open requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepMode {
    Abort,
    /// They finish first.
    Wait,
    /// They go on after the wake, with the outputs that they would have had.
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakefulness {
    Awake,
    /// It has given its memory back by itself, and the next request loads its model.
    Dozing,
    /// Requests wait for the wake.
    Paused,
    /// Requests are refused until the wake.
    Asleep,
}

impl Wakefulness {
    pub const REFUSAL: &str = "the server has been put to sleep; POST /wake_up wakes it";
}
