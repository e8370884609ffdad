//! A request's images once they have been checked. They stay compressed until the engine asks for their pixels.

use std::fmt;
use std::sync::Arc;

use plimsoll_fence::{Breach, Flow, Stage};
use plimsoll_images::{Header, Order, Scale, crops_in};
use plimsoll_processor::{Layout, Processor};
use plimsoll_request::{EngineError, ImageSource, PixelsReply};

use super::room::FileRoom;
use super::scan::PartPath;
use super::{Digest, ImageStore, TASK_TIME, digest};
use crate::ApiError;

/// In the order of the numbers that stand for them in the body. The last holder frees their memory.
pub struct Attachments {
    pub(super) files: Vec<Attachment>,
    pub(super) store: Arc<ImageStore>,
    pub(super) _room: Arc<FileRoom>,
}

pub(super) struct Attachment {
    pub path: PartPath,
    pub bytes: Arc<Vec<u8>>,
    pub digest: Digest,
    pub header: Header,
}

/// One of them, with what is to become of it.
pub struct PlannedImage {
    all: Arc<Attachments>,
    index: usize,
    pub layout: Layout,
    scale: Scale,
}

/// What the engine holds. Its tasks hold the image only while they run.
#[derive(Debug)]
pub struct PixelSource(pub Arc<PlannedImage>);

impl Attachments {
    pub fn count(&self) -> usize {
        self.files.len()
    }

    /// `None` if there is no such image.
    pub fn plan(
        self: &Arc<Self>,
        index: usize,
        processor: &Processor,
        cap: usize,
    ) -> Option<Result<PlannedImage, ApiError>> {
        let Attachment { path, header, .. } = self.files.get(index)?;
        Some(processor.layout(header.upright(), cap).map_err(|error| path.refusal(error)).and_then(|layout| {
            let scale = header.scale_for(&layout, self.store.shares.decoding_bytes());
            Ok(PlannedImage { scale: scale.map_err(|fault| path.refusal(fault))?, all: self.clone(), index, layout })
        }))
    }
}

impl PlannedImage {
    /// Of its file, and of all else that decides its pixels.
    pub fn digest(&self) -> Digest {
        digest(&[&self.file().digest, &self.order()])
    }

    fn file(&self) -> &Attachment {
        &self.all.files[self.index]
    }

    fn order(&self) -> Vec<u8> {
        Order::Crop { layout: self.layout.clone(), scale: self.scale }.to_bytes()
    }
}

impl ImageSource for PixelSource {
    fn decode(&self, reply: PixelsReply) {
        let (image, mut reply) = (Arc::downgrade(&self.0), Some(reply));
        self.0.all.store.fence.spawn(Stage::New, TASK_TIME, move |fence| {
            let Some(image) = image.upgrade() else { return Flow::Done };
            let Attachment { path, bytes, .. } = image.file();
            let crops = match fence.call_in_parts([&image.order(), bytes]) {
                Ok(pixels) => crops_in(pixels, &image.layout).ok_or(Breach::Crash),
                Err(Breach::Interrupted) => return Flow::Again(TASK_TIME),
                Err(breach) => Err(breach),
            };
            // The file has been decoded once already, so this is not the client's fault.
            let failed = |breach| EngineError::Unavailable(super::refusal(path, &breach).to_string());
            if let Some(reply) = reply.take() {
                reply(crops.map_err(failed));
            }
            Flow::Done
        });
    }
}

/// Without the file, which must never reach a log.
impl fmt::Debug for PlannedImage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the image at {}", self.file().path)
    }
}
