//! From a request's body to work for the engine, once there is room for its reply.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::ApiError;
use crate::budget::INLINE_BODY_BYTES;
use crate::generation::{Generation, reserved_bytes};
use crate::http::{Receipt, Upload, Wanted};
use crate::images::Attachments;
use crate::model::ServedModel;
use crate::parse::{Api, Found, Job, Lookup, PoolRoute, PoolWork, look_up, parse};
use crate::pool::Lease;
use crate::state::State;
use crate::worker::on_lane;

/// About what reading and tokenising a body takes for each of its bytes.
const TIME_PER_BYTE: Duration = Duration::from_nanos(500);
/// A long list of inputs is tokenised in turns of this length. The lanes count them as slow, and so keep one lane free.
const TURN_TIME: Duration = Duration::from_millis(20);

enum Attempt<T> {
    Granted(Box<T>, Lease),
    Short { bytes: usize },
}

impl State {
    /// Checks a request, waits for room for its largest possible reply, and hands it to the engine.
    ///
    /// A parsed request can be several times its body's size, so one that must wait is dropped and parsed again.
    pub async fn admit(
        self: &Arc<Self>,
        model: &Arc<ServedModel>,
        route: Api,
        mut upload: Upload,
        receipt: &Receipt,
    ) -> Result<Generation, ApiError> {
        let (caller, mut held, upload) = (upload.caller, upload.room.awaited.take(), Arc::new(upload));
        let (mut job, lease) = loop {
            let (model, images) = (model.clone(), upload.images.clone());
            let attempt =
                move |state: &Self, body: &[u8]| state.try_admit(&model, route, body, images.as_ref(), &mut held);
            match self.work_on(&upload, attempt).await? {
                Attempt::Granted(job, lease) => break (*job, lease),
                Attempt::Short { bytes } => {
                    held = Some(self.wait_for(Wanted::ReplyBytes(bytes), receipt).await?);
                }
            }
        };
        receipt.take();
        drop(upload);
        if let Some((source, grammars)) = job.grammar.take().zip(model.grammars.as_ref()) {
            let salt = job.prompts[0].request.cache_salt ^ caller.tenant;
            let grammar = grammars.compile(source, salt).await?;
            for prompt in &mut job.prompts {
                prompt.request.grammar = Some(grammar.clone());
            }
        }
        Generation::start(self.clone(), model.clone(), job, lease, caller)
    }

    /// The same for a model that pools. The lease comes before the tokens, and pays for them between two turns.
    pub async fn admit_inputs(
        self: &Arc<Self>,
        model: &Arc<ServedModel>,
        route: PoolRoute,
        mut upload: Upload,
        receipt: &Receipt,
    ) -> Result<(PoolWork, Lease), ApiError> {
        let (mut held, upload) = (upload.room.awaited.take(), Arc::new(upload));
        // Only a lane may wait for a template.
        let has_template = [false, true].into_iter().any(|has_tools| model.text.template_for(has_tools).is_ok());
        let is_inline = upload.bytes.len() <= INLINE_BODY_BYTES && !has_template;
        let admitted = loop {
            let model = model.clone();
            let mut attempt = move |state: &Self, body: &[u8]| state.try_admit_inputs(&model, route, body, &mut held);
            match if is_inline { attempt(self, &upload.bytes) } else { self.work_on(&upload, attempt).await }? {
                Attempt::Granted(job, lease) => break (*job, lease),
                Attempt::Short { bytes } => {
                    held = Some(self.wait_for(Wanted::ReplyBytes(bytes), receipt).await?);
                }
            }
        };
        receipt.take();
        let admitted = Arc::new(Mutex::new(admitted));
        while !admitted.lock().0.is_tokenised() {
            let (model, upload, admitted) = (model.clone(), upload.clone(), admitted.clone());
            let turn = move || admitted.lock().0.tokenise(&upload.bytes, &model.text, &model.config.limits, TURN_TIME);
            on_lane(self.text_fence(), TURN_TIME, turn).await??;
        }
        let (job, mut lease) = Arc::into_inner(admitted).expect("a turn lets go before it answers").into_inner();
        lease.shrink(job.reserved_bytes(&model.config.limits));
        Ok((job, lease))
    }

    /// Finds tokens on a worker. The lease pays for them.
    pub async fn look_up(
        self: &Arc<Self>,
        model: &Arc<ServedModel>,
        lookup: Lookup,
        mut upload: Upload,
        receipt: &Receipt,
    ) -> Result<(Found, Lease), ApiError> {
        let bytes = self.replies.total_bytes().min(size_of::<u32>() * model.config.limits.max_model_len);
        let lease = match upload.room.awaited.take().or_else(|| self.replies.try_lease(bytes)) {
            Some(lease) => lease,
            None => self.wait_for(Wanted::ReplyBytes(bytes), receipt).await?,
        };
        receipt.take();
        let (model, images) = (model.clone(), upload.images.take());
        let find = move |_: &Self, body: &[u8]| look_up(lookup, body, images.as_ref(), &model.text, &model.config);
        Ok((self.work_on(&Arc::new(upload), find).await?, lease))
    }

    /// Among several models, each has its own share of the places, so that its backlog keeps no other model's requests out.
    pub async fn take_seat(&self, model: &Arc<ServedModel>, receipt: &Receipt) -> Result<(), ApiError> {
        if self.models.len() > 1 && receipt.seat().borrow().is_none() {
            let index = self.models.iter().position(|it| Arc::ptr_eq(it, model)).expect("it is one of them");
            let seat = match self.seats[index].try_take() {
                Some(seat) => seat,
                None => self.wait_for(Wanted::Seat(index), receipt).await?,
            };
            receipt.seat().replace(Some(seat));
        }
        Ok(())
    }

    /// In the request's socket, if it can go back there.
    async fn wait_for(&self, wanted: Wanted, receipt: &Receipt) -> Result<Lease, ApiError> {
        receipt.put_back(wanted).await;
        tokio::select! {
            lease = self.lease(wanted) => Ok(lease),
            error = self.closed() => Err(error),
        }
    }

    /// The workers are the text helper's lanes, so large bodies and slow templates wait only for their own kind.
    pub async fn work_on<T: Send + 'static>(
        self: &Arc<Self>,
        upload: &Arc<Upload>,
        mut work: impl FnMut(&Self, &[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (state, upload) = (self.clone(), upload.clone());
        on_lane(self.text_fence(), TIME_PER_BYTE * upload.bytes.len() as u32, move || work(&state, &upload.bytes))
            .await?
    }

    fn try_admit(
        &self,
        model: &ServedModel,
        route: Api,
        body: &[u8],
        images: Option<&Arc<Attachments>>,
        held: &mut Option<Lease>,
    ) -> Result<Attempt<Job>, ApiError> {
        let job = parse(route, body, images, &model.text, &model.config)?;
        let requests = job.prompts.iter().map(|prompt| &prompt.request);
        let guides =
            job.grammar.as_ref().map_or(0, |source| source.reserved_bytes(requests, model.config.limits.vocab));
        let bytes = reserved_bytes(&job, &model.text.spellings) + guides;
        self.reserve(job, bytes, held, "lower `max_tokens`, `n`, the number of logprobs or the number of prompts")
    }

    fn try_admit_inputs(
        &self,
        model: &ServedModel,
        route: PoolRoute,
        body: &[u8],
        held: &mut Option<Lease>,
    ) -> Result<Attempt<PoolWork>, ApiError> {
        let (job, limits) = (PoolWork::read(route, body, &model.text, &model.config)?, &model.config.limits);
        let bytes = job.reserved_bytes(limits);
        let mut attempt = self.reserve(job, bytes, held, "send fewer inputs")?;
        if let Attempt::Granted(job, _) = &mut attempt {
            // Most requests need no second turn.
            job.tokenise(body, &model.text, limits, TURN_TIME / 8)?;
        }
        Ok(attempt)
    }

    fn reserve<T>(&self, job: T, bytes: usize, held: &mut Option<Lease>, cure: &str) -> Result<Attempt<T>, ApiError> {
        let total = self.replies.total_bytes();
        if bytes > total {
            return Err(ApiError::bad_request(format!(
                "the reply could take {bytes} bytes, and the server has {total} for all replies (--reply-memory); {cure}"
            )));
        }
        let lease = held.take().filter(|lease| lease.covers(bytes)).or_else(|| self.replies.try_lease(bytes));
        Ok(lease.map_or(Attempt::Short { bytes }, |lease| Attempt::Granted(job.into(), lease)))
    }
}
