//! The server's side of a grammar: its source and each choice's tokens, from which the helper can make any mask again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::Mutex;
use plimsoll_fence::{Breach, Fence, Flow, Stage};
use plimsoll_request::{EngineError, Grammar, Guide, Mask, MaskReply, Request, limits};
use tokio::sync::OnceCell;

use super::pacing::{self, Beat, Pacing};
use super::protocol::{GrammarQuery, GrammarSetup, OutputTail, Recipe, Ruling, SpelledTokens, TimedDraft, encode};
use crate::budget::GUIDED_DRAFT_TOKENS;
use crate::text::Spellings;
use crate::worker::on_lane;
use crate::{ApiError, Limits, helpers};

/// The structures and small allocations that come with a grammar, and with each guide. A guide's include the engine's
/// record of it, with a whole draft and the tokens last drawn.
const GRAMMAR_BYTES: usize = 1024;
const GUIDE_BYTES: usize = 608 + size_of::<u32>() * (limits::DRAFT_TOKENS + 2 * GUIDED_DRAFT_TOKENS);

/// A constraint that has not been compiled.
pub struct GrammarSource {
    field: &'static str,
    recipe: Box<[u8]>,
}

/// The grammars of the open requests. Those with the same source are one.
pub struct Grammars {
    pub fence: Arc<Fence>,
    vocabulary: usize,
    /// What a step's drafts get of the helper's time, however short the step.
    pub(super) least_draft_time: Duration,
    /// The keys are secret, so that nobody can compose a source that lands on another's.
    hashers: [RandomState; 2],
    open: Mutex<BTreeMap<u128, Weak<SharedGrammar>>>,
}

struct SharedGrammar {
    fence: Arc<Fence>,
    vocabulary: usize,
    key: u128,
    source: GrammarSource,
    first_mask: OnceCell<Result<Mask, ApiError>>,
    books: Mutex<Books>,
    pacing: Mutex<Pacing>,
}

/// A grammar has one task at a time, so however many choices it has, it takes one lane and one turn.
#[derive(Default)]
struct Books {
    asked: VecDeque<Weak<GuideState>>,
    has_task: bool,
    last_mask_time: Duration,
    slots: usize,
    free_slots: BTreeSet<usize>,
}

struct Compiled {
    shared: Arc<SharedGrammar>,
    first_mask: Mask,
}

struct GuideState {
    id: u64,
    progress: Mutex<GuideProgress>,
}

struct GuideProgress {
    tokens: Vec<u32>,
    /// How many of them came before the latest.
    known: usize,
    /// It is tried once.
    draft: Vec<u32>,
    /// False once a draft of this choice has gone wrong.
    takes_drafts: bool,
    beat: Beat,
    slot: Option<usize>,
    reply: Option<MaskReply>,
}

struct RemoteGuide {
    shared: Arc<SharedGrammar>,
    choice: Arc<GuideState>,
}

enum GuideError {
    Breach(Breach),
    Complaint(String),
}

impl GrammarSource {
    pub fn new(field: &'static str, recipe: &Recipe) -> Self {
        Self { field, recipe: encode(recipe).into() }
    }

    /// The most that the server holds for it, and for the guides and masks of these requests.
    pub fn reserved_bytes<'a>(&self, requests: impl Iterator<Item = &'a Request>, vocab: usize) -> usize {
        let mask = vocab / 8 + 32;
        let guides = |request: &Request| {
            request.choices as usize * (GUIDE_BYTES + mask + size_of::<u32>() * request.max_tokens as usize)
        };
        GRAMMAR_BYTES + self.recipe.len() + mask + requests.map(guides).sum::<usize>()
    }
}

impl Grammars {
    /// Starts one helper for all the models, and gives the grammars of each that generates. With each model's spellings
    /// come the tokens that end a text, which count as special.
    pub fn start(models: &[(&Spellings, &[u32])], limits: &[Limits]) -> io::Result<Vec<Self>> {
        let spelled = |(&(spellings, ends), limits): (&(&Spellings, &[u32]), &Limits)| {
            let token = |token| (spellings.bytes(token), spellings.is_special(token) || ends.contains(&token));
            encode(&SpelledTokens::from_iter((0..limits.vocab as u32).map(token)))
        };
        let encoded: Vec<_> = models.iter().zip(limits).filter(|(_, limits)| !limits.pools()).map(spelled).collect();
        let vocabularies = encoded.iter().map(Vec::as_slice).collect();
        let mut setup = encode(&GrammarSetup { cache_bytes: helpers::grammar_cache_bytes(limits), vocabularies });
        setup.shrink_to_fit();
        let Some(fence) = helpers::start_grammar(limits, setup)? else { return Ok(Vec::new()) };
        let grammars = |vocabulary| {
            let (hashers, open) = Default::default();
            Self { fence: fence.clone(), vocabulary, least_draft_time: pacing::LEAST_TIME, hashers, open }
        };
        Ok((0..encoded.len()).map(grammars).collect())
    }

    /// Only requests with the same `salt` share a compiled grammar, since its speed would show who has sent what.
    pub async fn compile(&self, source: GrammarSource, salt: u64) -> Result<Arc<dyn Grammar>, ApiError> {
        let shared = self.share(source, salt);
        let first_mask = shared.first_mask.get_or_init(async || {
            let shared = shared.clone();
            let ask =
                move || shared.ask_in_full(None).map(|mut masks| masks.remove(0)).map_err(|fault| shared.error(fault));
            on_lane(&self.fence, Duration::ZERO, ask).await?
        });
        Ok(Arc::new(Compiled { first_mask: first_mask.await.clone()?, shared }))
    }

    fn share(&self, source: GrammarSource, salt: u64) -> Arc<SharedGrammar> {
        let [low, high] = self.hashers.each_ref().map(|hasher| hasher.hash_one((salt, source.field, &source.recipe)));
        let (key, mut open) = (u128::from(high) << 64 | u128::from(low), self.open.lock());
        open.retain(|_, shared| shared.strong_count() > 0);
        open.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (fence, first_mask, books) = (self.fence.clone(), OnceCell::new(), Mutex::default());
            let pacing = Mutex::new(Pacing::new(self.least_draft_time));
            let vocabulary = self.vocabulary;
            let shared = Arc::new(SharedGrammar { fence, vocabulary, key, source, first_mask, books, pacing });
            open.insert(key, Arc::downgrade(&shared));
            shared
        })
    }
}

impl SharedGrammar {
    /// One turn on a lane: the masks of the choice that has waited longest.
    fn take_turn(&self) -> Flow {
        let next = self.books.lock().asked.pop_front();
        if let Some(choice) = next.as_ref().and_then(Weak::upgrade) {
            match self.next_masks(&choice) {
                Err(GuideError::Breach(Breach::Interrupted)) => {
                    self.books.lock().asked.push_front(Arc::downgrade(&choice))
                }
                outcome => {
                    let reply = choice.progress.lock().reply.take().expect("the choice has asked");
                    reply(outcome.map_err(|fault| self.failure(fault)));
                }
            }
        }
        let mut books = self.books.lock();
        books.has_task = !books.asked.is_empty();
        if books.has_task { Flow::Again(books.last_mask_time) } else { Flow::Done }
    }

    fn next_masks(&self, choice: &GuideState) -> Result<Vec<Mask>, GuideError> {
        let output = |is_whole: bool, draft: TimedDraft| {
            let GuideProgress { tokens, known, slot, .. } = &*choice.progress.lock();
            let known = if is_whole { 0 } else { *known };
            let slot = slot.expect("a choice that has asked has a slot");
            OutputTail { slot, choice: choice.id, known, tokens: tokens[known..].to_vec(), draft }
        };
        let began = Instant::now();
        let (draft, beat) = self.take_draft(choice, began);
        let has_draft = !draft.tokens.is_empty();
        match self.ask(None, Some(output(false, draft))) {
            Ok(Some(masks)) => {
                let now = Instant::now();
                self.books.lock().last_mask_time = now - began;
                if has_draft {
                    self.pacing.lock().answered(beat, now - began, now);
                }
                Ok(masks)
            }
            // The draft may be the cause, so only another turn, without it, has a verdict.
            Err(_) if has_draft => {
                choice.progress.lock().takes_drafts = false;
                self.pacing.lock().failed(Instant::now());
                self.fence.excuse();
                Err(GuideError::Breach(Breach::Interrupted))
            }
            // What other outputs had taught the lexer may be what grew, so only a fresh helper's verdict counts.
            Ok(None) | Err(GuideError::Breach(Breach::Memory(_))) => {
                self.ask_in_full(Some(output(true, TimedDraft::default())))
            }
            Err(fault) => Err(fault),
        }
    }

    /// The draft has no tokens if there is no time for it.
    fn take_draft(&self, choice: &GuideState, now: Instant) -> (TimedDraft, Beat) {
        let (books, mut progress) = (self.books.lock(), choice.progress.lock());
        let time = self.pacing.lock().allow(progress.beat, books.slots - books.free_slots.len(), now);
        let tokens = std::mem::take(&mut progress.draft);
        let is_tried = progress.takes_drafts && !time.is_zero();
        (if is_tried { TimedDraft { tokens, time } } else { TimedDraft::default() }, progress.beat)
    }

    fn ask_in_full(&self, output: Option<OutputTail>) -> Result<Vec<Mask>, GuideError> {
        Ok(self.ask(Some(&self.source.recipe), output)?.expect("the helper has been told everything"))
    }

    fn ask(&self, recipe: Option<&[u8]>, output: Option<OutputTail>) -> Result<Option<Vec<Mask>>, GuideError> {
        let answer = self
            .fence
            .call(&encode(&GrammarQuery { vocabulary: self.vocabulary, key: self.key, recipe, output }))
            .map_err(GuideError::Breach)?;
        match postcard::from_bytes(&answer).expect("the helper sends answers") {
            Ruling::Masks(masks) => {
                let mask = |bytes: &&[u8]| Mask(bytes.as_chunks().0.iter().map(|&it| u32::from_ne_bytes(it)).collect());
                Ok(Some(masks.iter().map(mask).collect()))
            }
            Ruling::Unknown => Ok(None),
            Ruling::Complaint(complaint) => Err(GuideError::Complaint(complaint.to_owned())),
        }
    }

    fn error(&self, fault: GuideError) -> ApiError {
        match fault {
            GuideError::Breach(breach) => crate::worker::refusal(self.source.field, &breach),
            GuideError::Complaint(complaint) => ApiError::field(self.source.field, complaint),
        }
    }

    fn failure(&self, fault: GuideError) -> EngineError {
        match fault {
            GuideError::Breach(breach @ (Breach::Busy | Breach::Unavailable(_))) => {
                EngineError::Server(breach.to_string())
            }
            fault => EngineError::Request(self.error(fault).to_string()),
        }
    }
}

impl Grammar for Compiled {
    fn first_mask(&self) -> Mask {
        self.first_mask.clone()
    }

    fn guide(&self, max_tokens: usize) -> Box<dyn Guide> {
        static CHOICES: AtomicU64 = AtomicU64::new(0);
        let progress = Mutex::new(GuideProgress {
            tokens: Vec::with_capacity(max_tokens),
            known: 0,
            draft: Vec::new(),
            takes_drafts: true,
            beat: Beat::first(Instant::now()),
            slot: None,
            reply: None,
        });
        let choice = Arc::new(GuideState { id: CHOICES.fetch_add(1, Ordering::Relaxed), progress });
        Box::new(RemoteGuide { shared: self.shared.clone(), choice })
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Compiled").finish_non_exhaustive()
    }
}

impl Guide for RemoteGuide {
    fn advance(&mut self, tokens: &[u32], draft: &[u32], reply: MaskReply) {
        let (mut books, mut progress) = (self.shared.books.lock(), self.choice.progress.lock());
        progress.known = progress.tokens.len();
        progress.tokens.extend(tokens);
        progress.draft = draft[..draft.len().min(GUIDED_DRAFT_TOKENS)].to_vec();
        progress.beat = progress.beat.next(Instant::now());
        progress.reply = Some(reply);
        progress.slot.get_or_insert_with(|| {
            books.free_slots.pop_first().unwrap_or_else(|| {
                books.slots += 1;
                books.slots
            })
        });
        books.asked.push_back(Arc::downgrade(&self.choice));
        let (needs_task, expected) = (!std::mem::replace(&mut books.has_task, true), books.last_mask_time);
        // The lane that wakes takes both locks.
        drop((books, progress));
        if needs_task {
            // Weak, so that a task in the queue keeps nothing that its requests have stopped paying for.
            let shared = Arc::downgrade(&self.shared);
            let turn = move |_: &Fence| shared.upgrade().map_or(Flow::Done, |shared| shared.take_turn());
            self.shared.fence.spawn(Stage::Running, expected, turn);
        }
    }
}

impl Drop for RemoteGuide {
    fn drop(&mut self) {
        let slot = self.choice.progress.lock().slot;
        self.shared.books.lock().free_slots.extend(slot);
    }
}
