//! The real scheduler, on a model of the blocks that proves every read.

mod device;
mod images;
mod lending;
mod random;
mod scenes;
mod turns;
mod world;
