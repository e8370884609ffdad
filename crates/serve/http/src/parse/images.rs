//! A conversation's images, from its parts to their places in the prompt.
//!
//! An image goes through the conversation as a tag in its message's text, so that whatever moves or joins messages
//! takes it along. The template sees it as a part, and writes a placeholder. That is replaced by the processor's
//! markers, with one image token for each crop, and once there are tokens each of those becomes a run.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};

use plimsoll_processor::{Marker, Processor, Size};
use plimsoll_request::{Crop, Image};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::Body;
use super::field::{Name, TextOr};
use super::request::{ChatMessage, Role};
use crate::images::{Attachments, NO_IMAGES, PixelSource, PlannedImage};
use crate::text::Capabilities;
use crate::{ApiError, ModelConfig, Object, Text};

const OPTIONS: Name = "mm_processor_kwargs";
/// As at OpenAI.
const LOW_DETAIL: Size = Size::square(512);
const TAG_END: char = '\u{fdd1}';

/// Random, so that no text has it. The image's index and [`TAG_END`] follow.
static TAG: LazyLock<String> =
    LazyLock::new(|| std::iter::once('\u{fdd0}').chain((0..20).map(|_| fastrand::digit(10))).collect());

#[derive(Deserialize, JsonSchema)]
pub struct ImageFields<'a> {
    /// Options for the size of the request's images, such as `max_pixels`.
    #[serde(borrow)]
    #[schemars(with = "Option<Object>")]
    mm_processor_kwargs: Option<&'a RawValue>,
}

/// OpenAI's `image_url`, or Anthropic's `source`.
#[derive(Deserialize, JsonSchema)]
pub struct ImageParam {
    url: Option<String>,
    /// In base64.
    data: Option<String>,
    detail: Option<String>,
}

/// The images that a body's parts have named so far.
pub struct BodyImages<'a> {
    /// With the cap on an image's tokens. The error says why the model takes no images.
    model: Result<(Processor, usize), &'a str>,
    attached: Option<&'a Arc<Attachments>>,
    /// The images' own tokens may be no more.
    context: usize,
    planned: RefCell<Vec<Arc<PlannedImage>>>,
}

/// A stretch of a message's content.
pub enum Segment<'a> {
    Text(&'a str),
    Image(usize),
}

/// The images of one prompt, in its order.
pub struct PromptImages<'a> {
    name: Name,
    processor: &'a Processor,
    text: &'a Text,
    images: Vec<Arc<PlannedImage>>,
}

impl<'a> BodyImages<'a> {
    pub fn refused(reason: &'a str) -> Self {
        Self { model: Err(reason), attached: None, context: 0, planned: RefCell::default() }
    }

    pub fn new(body: &Body, config: &'a ModelConfig, attached: Option<&'a Arc<Attachments>>) -> Result<Self, ApiError> {
        let (processor, limits) = match (&config.processor, config.limits.images) {
            (Ok(processor), Some(limits)) => (processor, limits),
            (Ok(_), None) => return Ok(Self::refused(NO_IMAGES)),
            (Err(reason), _) => return Ok(Self::refused(reason)),
        };
        // Clients send the same options with every request, and they matter only to one with images.
        let options = attached.map(|_| body.read::<ImageFields>()).transpose()?.and_then(|it| it.mm_processor_kwargs);
        let options = options.map(|json| body.tree::<Object>(OPTIONS, json.get())).transpose()?.unwrap_or_default();
        let processor = processor.with_options(&options);
        let processor = processor.map_err(|error| ApiError::field(OPTIONS, format_args!("is not valid: {error}")))?;
        let context = config.limits.max_model_len;
        Ok(Self { model: Ok((processor, limits.tokens)), attached, context, planned: RefCell::default() })
    }

    /// The refusal of a part that is neither text nor an image.
    pub fn other_part(&self, name: Name, kind: &str) -> ApiError {
        let besides = if self.model.is_ok() { " and images" } else { "" };
        ApiError::field(name, format_args!("has a part of type {kind:?}; send only text{besides}"))
    }

    /// The tag for an image's part. Its URL or its data has been replaced by a number.
    pub fn tag(
        &self,
        name: Name,
        image: Option<TextOr<ImageParam>>,
        detail: Option<String>,
    ) -> Result<String, ApiError> {
        let model = self.model.as_ref();
        let (processor, cap) =
            model.map_err(|reason| ApiError::field(name, format_args!("has an image, but {reason}")))?;
        let (number, detail) = match image {
            Some(TextOr::Other(image)) => (image.url.or(image.data), image.detail.or(detail)),
            Some(TextOr::Text(url)) => (Some(url), detail),
            None => (None, None),
        };
        let cap = match detail.as_deref() {
            None | Some("auto" | "high" | "original") => *cap,
            Some("low") => processor.tokens_in(LOW_DETAIL.area()).min(*cap),
            Some(other) => {
                let cure = "use \"low\", \"high\", \"original\" or \"auto\"";
                return Err(ApiError::field(name, format_args!("has an image with the `detail` {other:.40?}; {cure}")));
            }
        };
        let mut planned = self.planned.borrow_mut();
        // A part that the scan passed over may hold a number too, and would get round the limit on images.
        let attached = self.attached.filter(|attached| planned.len() < attached.count());
        let image = number.and_then(|number| attached?.plan(number.parse().ok()?, processor, cap));
        let lacking = "has an image without a URL or data; send it in a URL such as data:image/png;base64,...";
        planned.push(Arc::new(image.ok_or_else(|| ApiError::field(name, lacking))??));
        if tokens_of(&planned) > self.context {
            return Err(too_long(self.context, &planned));
        }
        Ok(format!("{}{}{TAG_END}", *TAG, planned.len() - 1))
    }

    /// The tokens that only an image may put into a prompt.
    pub fn reserved_tokens(&self, text: &Text) -> Vec<String> {
        let tokens = self.model.iter().flat_map(|(processor, _)| [processor.placeholder(), processor.image_token()]);
        let mut names = Vec::from_iter(tokens.filter_map(|token| text.tokenizer.name(token)));
        names.dedup();
        names
    }

    /// Leaves only the tags that the template takes as parts. The others become what it would have written.
    pub fn place<'b>(
        &'b self,
        name: Name,
        messages: &mut [ChatMessage],
        capabilities: &Capabilities,
        text: &'b Text,
    ) -> Result<Option<PromptImages<'b>>, ApiError> {
        let planned = self.planned.take();
        let Some((processor, _)) = self.model.as_ref().ok().filter(|_| !planned.is_empty()) else { return Ok(None) };
        let mut prompt = PromptImages { name, processor, text, images: Vec::with_capacity(planned.len()) };
        let mut placeholder = String::new();
        prompt.spell(&processor.default_placeholder(), &mut placeholder)?;
        for message in messages.iter_mut().filter(|message| has_images(&message.content)) {
            let mut written = String::new();
            for segment in segments(&message.content) {
                match segment {
                    Segment::Text(text) => written.push_str(text),
                    Segment::Image(index) => {
                        written.push_str(&placeholder);
                        prompt.images.push(planned[index].clone());
                    }
                }
            }
            let is_shown = match message.role {
                Role::User => capabilities.shows_images,
                Role::Tool => capabilities.shows_result_images,
                _ => false,
            };
            if !is_shown {
                message.content = written;
            }
        }
        Ok(Some(prompt))
    }
}

impl PromptImages<'_> {
    /// Puts each image's markers in the place of its placeholder. One that was typed has a gap in it by now.
    pub fn mark(&self, prompt: &str) -> Result<String, ApiError> {
        let placeholder = self.token(self.processor.placeholder())?;
        self.check_count(prompt.matches(&placeholder).count(), self.images.len())?;
        let (mut marked, mut images) = (String::new(), self.images.iter());
        for text in prompt.split(&placeholder) {
            marked.push_str(text);
            if let Some(image) = images.next() {
                self.spell(&self.processor.markers(&image.layout), &mut marked)?;
            }
        }
        Ok(marked)
    }

    /// Makes a run of each image token.
    pub fn expand(self, tokens: &[u32], context: usize) -> Result<(Vec<u32>, Vec<Image>), ApiError> {
        let image_token = self.processor.image_token();
        let crops = self.images.iter().map(|image| image.layout.crops.len()).sum();
        self.check_count(tokens.iter().filter(|&&token| token == image_token).count(), crops)?;
        if tokens.last() == Some(&image_token) {
            return Err(ApiError::field(self.name, "makes a prompt that ends inside an image; add text after it"));
        }
        let length = tokens.len() - crops + tokens_of(&self.images);
        if length > context {
            return Err(too_long(context, &self.images));
        }
        let (mut expanded, mut texts) = (Vec::with_capacity(length), tokens.split(|&token| token == image_token));
        let mut images = Vec::with_capacity(self.images.len());
        for image in self.images {
            let crops = image.layout.crops.iter().zip(&mut texts).map(|(crop, text)| {
                expanded.extend(text);
                let start = expanded.len();
                expanded.resize(start + crop.tokens(), image_token);
                Crop { start: start as u32, rows: crop.grid.height, columns: crop.grid.width }
            });
            images.push(Image { digest: image.digest(), crops: crops.collect(), source: Arc::new(PixelSource(image)) });
        }
        expanded.extend(texts.flatten());
        Ok((expanded, images))
    }

    fn check_count(&self, found: usize, expected: usize) -> Result<(), ApiError> {
        if found == expected {
            return Ok(());
        }
        let cure = "move the images to the user's last message, or change the template";
        let complaint = format_args!("has images for {expected} places, but the chat template made {found}; {cure}");
        Err(ApiError::field(self.name, complaint))
    }

    fn spell(&self, markers: &[Marker], out: &mut String) -> Result<(), ApiError> {
        for marker in markers {
            match marker {
                Marker::Text(text) => out.push_str(text),
                Marker::Token(token) => out.push_str(&self.token(*token)?),
                Marker::Crop => out.push_str(&self.token(self.processor.image_token())?),
            }
        }
        Ok(())
    }

    fn token(&self, token: u32) -> Result<String, ApiError> {
        let cure = "send only text, or start with the model's own tokenizer";
        let lacking =
            || ApiError::field(self.name, format_args!("has an image, but the tokenizer lacks token {token}; {cure}"));
        self.text.tokenizer.name(token).ok_or_else(lacking)
    }
}

fn tokens_of(images: &[Arc<PlannedImage>]) -> usize {
    images.iter().map(|image| image.layout.tokens()).sum()
}

fn too_long(context: usize, images: &[Arc<PlannedImage>]) -> ApiError {
    let (tokens, cure) = (tokens_of(images), "send less, or make the images smaller with `detail` or `max_pixels`");
    ApiError::too_long(context, format_args!("the prompt has more, with at least {tokens} for its images; {cure}"))
}

pub fn has_images(content: &str) -> bool {
    content.contains(TAG.as_str())
}

/// No text is empty.
pub fn segments(content: &str) -> impl Iterator<Item = Segment<'_>> {
    let stretches = content.split(TAG.as_str()).enumerate().flat_map(|(position, stretch)| {
        let tagged = stretch.split_once(TAG_END).filter(|_| position > 0);
        let (index, text) = tagged.map_or((None, stretch), |(index, text)| (index.parse().ok(), text));
        [index.map(Segment::Image), (!text.is_empty()).then_some(Segment::Text(text))]
    });
    stretches.flatten()
}

/// What comes between two of a message's parts. A processor has its own marks around an image.
pub fn line_break(before: &str, after: &str) -> &'static str {
    if before.ends_with(TAG_END) || after.starts_with(TAG.as_str()) { "" } else { "\n" }
}
