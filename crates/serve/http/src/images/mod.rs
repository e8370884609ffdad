//! A request's images, from its body to the pixels that the engine asks for.
//!
//! `scan` finds them in the body. `intake` takes them out of it, reads them from their `origin`, and has the image
//! helper check each one. They then wait compressed, as `attached`, in their `room`. `limits` sizes all of that.

mod access;
mod attached;
mod intake;
mod limits;
mod origin;
mod room;
mod scan;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plimsoll_fence::{Breach, Fence};
use plimsoll_hub::WebClient;
use plimsoll_images::Header;
use ring::digest::{Context, SHA256};
use tokio::sync::Semaphore;

pub use self::access::MediaAccess;
pub(crate) use self::attached::{Attachments, PixelSource, PlannedImage};
pub(crate) use self::limits::ImageShares;
pub use self::limits::{ImageLimits, media_bytes};
use self::scan::PartPath;
pub(crate) use self::scan::scan;
use crate::helpers::IMAGE;
use crate::pool::TieredPool;
use crate::{ApiError, Limits, worker};

pub(crate) const NO_IMAGES: &str = "this model takes no images; send only text";
/// The helper has one lane, and its tasks all claim to be this slow. The fence would stop a running one for the sake
/// of a quicker one.
const TASK_TIME: Duration = Duration::from_secs(1);
const KNOWN_FILES: usize = 1024;

type Digest = [u8; 32];

/// What all requests' images share.
pub(crate) struct ImageStore {
    pub fence: Arc<Fence>,
    pub files: TieredPool,
    shares: ImageShares,
    access: MediaAccess,
    web: WebClient,
    readers: Arc<Semaphore>,
    known: Mutex<KnownFiles>,
}

/// The headers of the files that were last found to be whole, with the newest first.
#[derive(Default)]
struct KnownFiles(VecDeque<(Digest, Header)>);

impl ImageStore {
    /// Starts the image helper, if any of the models takes images.
    pub fn start(models: &[Limits], access: &MediaAccess) -> io::Result<Option<Arc<Self>>> {
        let Some(shares) = ImageShares::of(models) else { return Ok(None) };
        Ok(Some(Arc::new(Self {
            fence: Arc::new(Fence::new(IMAGE, shares.allowance(&models[0]), Vec::new())?),
            files: TieredPool::new(shares.files_bytes() - shares.small_files_bytes(), shares.small_files_bytes()),
            shares,
            access: access.clone(),
            web: WebClient::from_env(),
            readers: Arc::new(Semaphore::new(limits::READERS)),
            known: Mutex::default(),
        })))
    }
}

impl KnownFiles {
    fn get(&mut self, key: &Digest) -> Option<Header> {
        let (_, header) = self.0.remove(self.0.iter().position(|(own, _)| own == key)?)?;
        self.insert(*key, header);
        Some(header)
    }

    fn insert(&mut self, key: Digest, header: Header) {
        self.0.truncate(KNOWN_FILES - 1);
        self.0.push_front((key, header));
    }
}

/// Only the last of the parts may vary in length.
fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(part);
    }
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn refusal(path: &PartPath, breach: &Breach) -> ApiError {
    match breach {
        Breach::Memory(bytes) => path.refusal(format_args!(
            "takes more than the {bytes} bytes allowed to decode; scale it down, or raise --image-memory"
        )),
        Breach::Time(time) => path.refusal(format_args!(
            "takes longer than the {time:?} allowed to decode; scale it down, or raise --fence-timeout-seconds"
        )),
        Breach::Crash => path.refusal("makes its decoder fail; save it again"),
        Breach::Busy | Breach::Interrupted | Breach::Unavailable(_) => worker::refusal("messages", breach),
    }
}
