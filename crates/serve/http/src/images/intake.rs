//! Takes the images out of a body, reads those that are elsewhere, and checks each one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_images::{Header, Order, decode_base64, decoded_bytes_max, header_in};

use super::attached::{Attachment, Attachments};
use super::origin::Origin;
use super::room::{FileRoom, over_limit};
use super::scan::{Findings, PartPath, Stop, lift, scan};
use super::{Digest, ImageStore, TASK_TIME, digest, refusal};
use crate::budget::INLINE_SCAN_BYTES;
use crate::http::{Receipt, Upload};
use crate::state::State;
use crate::worker::on_lane;
use crate::{ApiError, Limits};

const SCAN_TIME_PER_BYTE: Duration = Duration::from_nanos(2);
/// What a file costs beside its bytes: its place in the body, its header and its layout.
const FILE_BYTES: usize = 2 << 10;
/// What is reserved for a file whose size is not known yet.
const UNKNOWN_FILE_BYTES: usize = 2 << 20;
/// For all that one request has fetched.
const FETCH_TIME: Duration = Duration::from_secs(10);

/// A body's images, and the memory that they need.
struct Survey {
    found: Findings,
    known_bytes: usize,
    /// With the files that are elsewhere.
    expected_bytes: usize,
}

struct ImageFile {
    bytes: Arc<Vec<u8>>,
    digest: Digest,
}

impl State {
    /// For a conversation. Afterwards the body is no larger than a worker can parse.
    pub async fn take_images(
        self: &Arc<Self>,
        limits: Limits,
        upload: Upload,
        receipt: &Receipt,
    ) -> Result<Upload, ApiError> {
        let Some(store) = self.images.as_ref().filter(|_| limits.images.is_some()) else { return Ok(upload) };
        let upload = Arc::new(upload);
        let unwrapped = |upload| Arc::into_inner(upload).expect("a worker lets go before it answers");
        let mut survey = self.survey(store, limits, &upload).await?;
        if survey.found.images.is_empty() {
            return Ok(unwrapped(upload));
        }
        // It must not go back to its socket, and come here again with room for its reply.
        receipt.take();
        let expected_bytes = survey.expected_bytes;
        let lease = match store.files.try_lease(expected_bytes) {
            Some(lease) => lease,
            None => {
                // Nothing pays for the findings meanwhile.
                drop(survey);
                let lease = store.files.lease(expected_bytes).await;
                survey = self.survey(store, limits, &upload).await?;
                lease
            }
        };
        let room = Arc::new(FileRoom::new(lease, expected_bytes, survey.known_bytes, store.shares.request_bytes()));
        let found = Arc::new(survey.found);
        let files = store.read_all(&found, &upload, &room, limits.caps.client_time.min(FETCH_TIME)).await?;
        room.settle();
        let owner = digest(&[&upload.caller.tenant.to_le_bytes(), &upload.bytes[found.cache_salt.clone()]]);
        let mut upload = unwrapped(upload);
        lift(&mut upload.bytes, &found.images);
        upload.room.shrink(upload.bytes.len());

        let mut attached = Vec::with_capacity(files.len());
        for (file, image) in files.into_iter().zip(&found.images) {
            let header = store.examine(&file, image.path, owner, &room).await?;
            attached.push(Attachment { path: image.path, bytes: file.bytes, digest: file.digest, header });
        }
        upload.images = Some(Arc::new(Attachments { files: attached, store: store.clone(), _room: room }));
        Ok(upload)
    }

    async fn survey(&self, store: &Arc<ImageStore>, limits: Limits, upload: &Arc<Upload>) -> Result<Survey, ApiError> {
        if upload.bytes.len() <= INLINE_SCAN_BYTES {
            return store.survey(&upload.bytes, &limits);
        }
        let (store, upload) = (store.clone(), upload.clone());
        let time = SCAN_TIME_PER_BYTE * upload.bytes.len() as u32;
        on_lane(self.text_fence(), time, move || store.survey(&upload.bytes, &limits)).await?
    }
}

impl ImageStore {
    /// Makes every refusal that needs no file.
    fn survey(&self, body: &[u8], limits: &Limits) -> Result<Survey, ApiError> {
        let (per_prompt, bytes_max) =
            (limits.images.map_or(0, |images| images.per_prompt), self.shares.request_bytes());
        let images_max = per_prompt.min(limits.json_values());
        let found = match scan(body, Some(images_max)) {
            Ok(found) => found,
            // The parser says it better.
            Err(Stop::Malformed(_)) if body.len() <= limits.body_bytes() => Findings::default(),
            Err(Stop::Malformed(at)) => {
                return Err(ApiError::bad_request(format_args!(
                    "the body is not a JSON object: it breaks at byte {at}"
                )));
            }
            Err(Stop::TooMany(path)) => {
                let flag = if images_max == per_prompt { "--limit-mm-per-prompt" } else { "--max-json-values" };
                let complaint = format_args!("is one image more than the {images_max} allowed ({flag}); send fewer");
                return Err(path.refusal(complaint).with_code(ApiError::TOO_MANY_IMAGES));
            }
            Err(Stop::OtherMedia(path, kind)) => {
                return Err(path.refusal(format_args!("is a part of type {kind:?}; send only text and images")));
            }
        };
        limits.check_body_size(body.len() - found.images.iter().map(|image| image.text.len()).sum::<usize>())?;
        let (mut known_bytes, mut unknown_bytes) = (0, 0);
        for image in &found.images {
            match Origin::of(image, body, &self.access)? {
                Origin::Body(text) => known_bytes += FILE_BYTES + decoded_bytes_max(text.len()),
                Origin::Elsewhere(_) => {
                    (known_bytes, unknown_bytes) = (known_bytes + FILE_BYTES, unknown_bytes + UNKNOWN_FILE_BYTES);
                }
            }
            if known_bytes > bytes_max {
                return Err(over_limit(&image.path, bytes_max));
            }
        }
        Ok(Survey { found, known_bytes, expected_bytes: bytes_max.min(known_bytes + unknown_bytes) })
    }

    /// Each task holds the room, since it may outlive a request that is cancelled.
    async fn read_all(
        self: &Arc<Self>,
        found: &Arc<Findings>,
        upload: &Arc<Upload>,
        room: &Arc<FileRoom>,
        fetch_time: Duration,
    ) -> Result<Vec<ImageFile>, ApiError> {
        let held = (self.clone(), found.clone(), upload.clone(), room.clone());
        let in_body = on_lane(&self.fence, TASK_TIME, move || {
            let (store, found, upload, _room) = &held;
            let decode = |image| match Origin::of(image, &upload.bytes, &store.access)? {
                Origin::Body(text) => {
                    let bytes = decode_base64(&upload.bytes[text]).map_err(|fault| image.path.refusal(fault))?;
                    Ok(Some(ImageFile::new(bytes)))
                }
                Origin::Elsewhere(_) => Ok(None),
            };
            found.images.iter().map(decode).collect::<Result<Vec<_>, ApiError>>()
        });
        let (mut files, mut time_left) = (in_body.await??, fetch_time);
        for (file, image) in files.iter_mut().zip(&found.images) {
            let Origin::Elsewhere(location) = Origin::of(image, &upload.bytes, &self.access)? else { continue };
            let reader = self.readers.clone().acquire_owned().await.expect("it is never closed");
            let (store, room, path, deadline) = (self.clone(), room.clone(), image.path, Instant::now() + time_left);
            let read = tokio::task::spawn_blocking(move || {
                let _reader = reader;
                location.read(&path, &store, &room, deadline).map(ImageFile::new)
            });
            *file = Some(read.await.map_err(ApiError::internal)??);
            time_left = deadline.saturating_duration_since(Instant::now());
        }
        Ok(files.into_iter().flatten().collect())
    }

    /// A conversation sends its images again in every turn, so a file that has passed is remembered. That shows in the
    /// time of a reply, and so it counts only for the `owner`, who also shares cached prefixes.
    async fn examine(
        &self,
        file: &ImageFile,
        path: PartPath,
        owner: Digest,
        room: &Arc<FileRoom>,
    ) -> Result<Header, ApiError> {
        let key = digest(&[&owner, &file.digest]);
        if let Some(header) = self.known.lock().get(&key) {
            return Ok(header);
        }
        let order = Order::Examine { limit_bytes: self.shares.decoding_bytes() }.to_bytes();
        let held = (self.fence.clone(), file.bytes.clone(), room.clone());
        let reply = on_lane(&self.fence, TASK_TIME, move || {
            let (fence, bytes, _room) = &held;
            fence.call_in_parts([&order, bytes])
        });
        let reply = reply.await?.map_err(|breach| refusal(&path, &breach))?;
        let header = header_in(&reply).map_err(|fault| path.refusal(fault))?;
        self.known.lock().insert(key, header);
        Ok(header)
    }
}

impl ImageFile {
    fn new(bytes: Vec<u8>) -> Self {
        Self { digest: digest(&[&bytes]), bytes: Arc::new(bytes) }
    }
}
