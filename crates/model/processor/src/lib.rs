//! How a checkpoint's processor resizes an image, cuts it into crops and marks it in the prompt. This is arithmetic on
//! sizes: nothing here sees a pixel or opens a file.

mod error;
mod layout;
mod options;
mod processor;
mod reading;
mod settings;
mod sizing;

pub use error::Error;
pub use layout::{Crop, Filter, Layout, Marker, Size};
pub use processor::{Bounds, PixelScaling, Processor};
pub use reading::CONFIG_KEY;
