//! Whole runs against a server of our own on loopback.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use plimsoll_bench::{Client, Endpoint, Error, Failed, Load, LoadSampling, Sweep, SweepPage};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(60);

struct Mock {
    url: String,
    /// Each request's head and body, but for those to `/metrics`.
    seen: Arc<Mutex<Vec<(String, Value)>>>,
    /// The answers of `/metrics` to a client with the key `k`, last first. Any other gets a 404.
    metrics: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` gives the status and the body for the request that came in some place.
    fn start(answer: impl Fn(usize) -> (u16, String) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            seen: Arc::default(),
            metrics: Arc::default(),
        };
        let (seen, metrics, answer) = (mock.seen.clone(), mock.metrics.clone(), Arc::new(answer));
        thread::spawn(move || {
            let mut places = 0..;
            for stream in listener.incoming().flatten() {
                let (head, body) = request(&stream);
                if head.starts_with("GET /metrics ") {
                    let page = metrics.lock().unwrap().pop_if(|_| head.contains("authorization: Bearer k"));
                    respond(stream, page.map_or((404, String::new()), |page| (200, page)));
                    continue;
                }
                seen.lock().unwrap().push((head, body));
                let (answer, place) = (answer.clone(), places.next().unwrap());
                thread::spawn(move || respond(stream, answer(place)));
            }
        });
        mock
    }

    fn client(&self) -> Client {
        Client::new(&self.url, None, PATIENCE).unwrap()
    }

    fn prompts(&self) -> HashSet<String> {
        self.seen.lock().unwrap().drain(..).map(|(_, body)| body["prompt"].as_str().unwrap().to_owned()).collect()
    }
}

fn request(stream: &TcpStream) -> (String, Value) {
    let mut stream = BufReader::new(stream);
    let head: Vec<_> = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    (head.join("\n"), serde_json::from_reader(stream.take(length.unwrap_or(0))).unwrap_or_default())
}

fn respond(mut stream: TcpStream, (status, body): (u16, String)) {
    write!(stream, "HTTP/1.1 {status} Mock\r\ncontent-length: {}\r\n\r\n{body}", body.len()).ok();
}

/// As vLLM writes them, with two engines that each have these counts.
fn draft_counters([drafts, draft_tokens, accepted]: [f64; 3]) -> String {
    let counters = [("drafts", drafts), ("draft_tokens", draft_tokens), ("accepted_tokens", accepted)];
    let lines = counters.into_iter().chain([("accepted_tokens_per_pos", 5.0)]).map(|(name, count)| {
        let name = format!("vllm:spec_decode_num_{name}");
        format!(
            "# TYPE {name}_total counter\n{name}_total{{engine=\"0\",model_name=\"a}} 1\"}} {count:.1}\n\
             {name}_total{{engine=\"1\"}} {count:e} 1790000000000\n{name}_created{{engine=\"0\"}} 1.79e+09\n"
        )
    });
    lines.collect()
}

fn stream(chunks: usize, usage: Value) -> (u16, String) {
    let mut events = vec![json!({"choices": [{"text": "a"}]}); chunks];
    events.extend([json!({"choices": [{"text": "", "finish_reason": "length"}]}), json!({"usage": usage})]);
    (200, events.iter().map(|event| format!("data: {event}\n\n")).collect())
}

fn usage(tokens: usize, cached: usize) -> Value {
    json!({"prompt_tokens": 21, "completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}})
}

fn load() -> Load {
    let (model, route) = ("m".into(), Endpoint::Completions);
    Load {
        model,
        route,
        clients: 3,
        request_rate: None,
        requests: 6,
        warmups: 0,
        input_tokens: 20,
        output_tokens: 8,
        ignore_eos: true,
        seed: 0,
        sampling: LoadSampling::default(),
    }
}

#[test]
fn clients_run_together_and_the_warm_up_is_not_counted() {
    let together = Barrier::new(3);
    let mock = Mock::start(move |place| {
        if place > 0 {
            together.wait();
        }
        stream(8, usage(8, 0))
    });
    let summary = Load { warmups: 1, ..load() }.run(&mock.client()).unwrap();
    assert_eq!((summary.completed, summary.input_tokens, summary.output_tokens), (6, Some(126), 48));
    assert_eq!((summary.between_chunks_ms.unwrap().samples, summary.caveats.len()), (6 * 7, 0));
    assert_eq!(mock.prompts().len(), 7);
}

#[test]
fn at_a_rate_requests_do_not_wait_for_answers() {
    let all = Barrier::new(6);
    let mock = Mock::start(move |_| {
        all.wait();
        stream(8, usage(8, 0))
    });
    assert_eq!(Load { request_rate: Some(1000.0), clients: 100, ..load() }.run(&mock.client()).unwrap().completed, 6);
}

#[test]
fn the_wait_for_a_client_counts_as_latency() {
    let mock = Mock::start(|_| {
        thread::sleep(Duration::from_millis(30));
        stream(8, usage(8, 0))
    });
    let summary = Load { request_rate: Some(1e6), clients: 1, ..load() }.run(&mock.client()).unwrap();
    // All are due at once, so the last waits for six answers. A slow machine only adds to that.
    assert!(summary.first_token_ms.unwrap().p99 > 179.0, "{summary}");
    assert!(summary.caveats[0].contains("after they were due"), "{summary}");
}

#[test]
fn a_sweep_draws_the_runs_that_have_figures_and_quotes_the_server_as_text() {
    let mock = Mock::start(|place| if place < 12 { stream(8, usage(8, 0)) } else { (500, "<script>".into()) });
    let run = |clients| Load { clients, model: "<img>".into(), ..load() }.run(&mock.client()).unwrap();
    let mut sweep = Sweep { runs: [1, 3, 6].map(run).into() };
    for (run, (rate, ms)) in sweep.runs.iter_mut().zip([(100.0, 10.0), (400.0, 40.0)]) {
        run.output_tokens_per_second = rate;
        run.first_token_ms = Some(plimsoll_bench::Spread { median: ms, p99: ms, samples: 6 });
    }
    let (text, page) = (sweep.to_string(), SweepPage(&sweep).to_string());
    for row in [format!("40 ┤{:60}●3\n", ""), format!("10 ┤{:15}●1\n", ""), "At concurrency 6: 6 × HTTP 500".into()]
    {
        assert!(text.contains(&row), "{text}");
    }
    assert!(page.contains("<polyline points='127.0,185.5 352.0,22.0'/>"), "{page}");
    assert!(page.contains("&lt;script>") && !page.contains("<script") && !page.contains("<img"));
    sweep.runs.drain(..2);
    assert!(!sweep.to_string().contains('●') && !SweepPage(&sweep).to_string().contains("<svg"));
}

#[test]
fn a_sweep_names_the_load_that_it_really_had() {
    let mock = Mock::start(|_| stream(8, usage(8, 0)));
    let page = |levels: [(usize, f64); 2]| {
        let run = |(clients, rate)| Load { clients, request_rate: Some(rate), ..load() }.run(&mock.client()).unwrap();
        SweepPage(&Sweep { runs: levels.map(run).into() }).to_string()
    };
    let by_clients = page([(2, 1000.0), (64, 1000.0)]);
    assert!(by_clients.contains("1000 requests a second, ") && by_clients.contains("<tr><td>6<td>"), "{by_clients}");
    assert!(page([(2, 500.0), (2, 1000.0)]).contains("at most 2 at a time, "));
}

#[test]
fn a_seed_fixes_the_prompts_and_no_two_start_alike() {
    let mock = Mock::start(|_| stream(8, usage(8, 0)));
    let [first, again, other] = [0, 0, 1].map(|seed| {
        Load { seed, ..load() }.run(&mock.client()).unwrap();
        mock.prompts()
    });
    assert_eq!(first, again);
    assert!(first.iter().all(|prompt| prompt.split(' ').skip(1).count() == 20 && !prompt.contains("  ")));
    assert_eq!(first.union(&other).map(|prompt| &prompt[..20]).collect::<HashSet<_>>().len(), 12);
}

#[test]
fn only_the_sampling_fields_that_are_set_are_sent() {
    let mock = Mock::start(|_| stream(8, usage(8, 0)));
    let sampling = LoadSampling { temperature: 0.7, top_k: Some(40), logprobs: Some(5), ..Default::default() };
    for load in [load(), Load { sampling, ..load() }, Load { sampling, route: Endpoint::Chat, ..load() }] {
        Load { requests: 1, ..load }.run(&mock.client()).unwrap();
    }
    let fields = |body: &Value| -> Value {
        let names = ["temperature", "top_k", "top_p", "logprobs", "top_logprobs"];
        names.into_iter().filter_map(|name| Some((name, body.get(name)?.clone()))).collect()
    };
    let sent: Vec<_> = mock.seen.lock().unwrap().iter().map(|(_, body)| fields(body)).collect();
    let expected = [
        json!({"temperature": 0.0}),
        json!({"temperature": 0.7, "top_k": 40, "logprobs": 5}),
        json!({"temperature": 0.7, "top_k": 40, "logprobs": true, "top_logprobs": 5}),
    ];
    assert_eq!(sent, expected);
}

#[test]
fn a_server_that_departs_from_the_load_gets_a_caveat() {
    let cases = [
        (2, usage(8, 0), 48, "48 tokens came in 12 chunks"),
        (3, usage(3, 0), 18, "6 of 6 answers ended before 8 tokens"),
        (8, usage(8, 16), 48, "96 input tokens came from the server's cache"),
        (5, Value::Null, 30, "does not report usage"),
    ];
    for (chunks, usage, tokens, words) in cases {
        let summary = load().run(&Mock::start(move |_| stream(chunks, usage.clone())).client()).unwrap();
        assert_eq!((summary.output_tokens, summary.caveats.len()), (tokens, 1), "{words}");
        assert!(summary.to_string().contains(words), "{summary}");
    }
}

#[test]
fn failures_are_counted_by_reason_and_left_out_of_the_figures() {
    let mock = Mock::start(|place| match place {
        0 => (200, "data: {\"choices\": [{\"text\": \"a\"}]}\n\n".into()),
        1..4 => (429, json!({"error": {"message": "the queue is full"}}).to_string()),
        _ => stream(8, usage(8, 0)),
    });
    let summary = load().run(&mock.client()).unwrap();
    assert_eq!((summary.completed, summary.failed, summary.output_tokens), (2, 4, 16));
    let expected =
        [(3, "HTTP 429: the queue is full (lower --max-concurrency)"), (1, "the stream ended before the answer did")];
    assert_eq!(summary.failures, expected.map(|(requests, why)| Failed { requests, why: why.into() }));
}

#[test]
fn acceptance_is_the_change_in_the_servers_counters_or_is_left_out() {
    let mock = Mock::start(|_| stream(8, usage(8, 0)));
    let run = |pages: &[String]| {
        *mock.metrics.lock().unwrap() = pages.iter().rev().cloned().collect();
        load().run(&Client::new(&format!("{}/v1", mock.url), Some("k"), PATIENCE).unwrap()).unwrap()
    };
    let [before, after] = [[100.0, 300.0, 10.0], [110.0, 340.0, 35.0]].map(draft_counters);
    let drafted = run(&[before.clone(), after.clone()]);
    let expected = json!({"drafts": 20, "draft_tokens": 80, "accepted_tokens": 50, "accepted_share": 0.625,
        "tokens_per_step": 3.5});
    assert_eq!(json!(drafted)["speculation"], expected);
    assert!(["62.5% of 80\n", "3.50 in 20 steps"].iter().all(|it| drafted.to_string().contains(it)), "{drafted}");

    let other = "vllm:generation_tokens_total 7\n".to_owned();
    let unknown =
        [vec![], vec![other; 2], vec![before.clone()], vec![before.clone(); 2], vec![after, before]].map(|it| run(&it));
    assert!(unknown.iter().all(|run| run.speculation.is_none() && !run.to_string().contains("draft")));
    let mut sweep = Sweep { runs: unknown.into() };
    assert!(!format!("{sweep}{}", SweepPage(&sweep)).contains("accepted"));
    sweep.runs.push(drafted);
    let page = SweepPage(&sweep).to_string();
    assert!(page.contains("<td>-<td>-\n") && page.contains("<td>62.5%<td>3.50\n"), "{page}");
    assert!(sweep.to_string().contains("62.5%         3.50\n"), "{sweep}");
}

#[test]
fn a_silent_server_times_out() {
    let mock = Mock::start(|_| {
        thread::sleep(PATIENCE);
        stream(8, usage(8, 0))
    });
    let client = Client::new(&mock.url, None, Duration::from_millis(50)).unwrap();
    assert!(Load { warmups: 1, ..load() }.run(&client).unwrap_err().to_string().contains("--timeout-seconds"));
}

#[test]
fn the_key_goes_with_every_request_and_the_model_comes_from_the_list() {
    let mock = Mock::start(|place| match place {
        0 => (200, json!({"data": [{"id": "listed"}]}).to_string()),
        _ => stream(8, usage(8, 0)),
    });
    let client = Client::new(&format!("{}/v1/", mock.url), Some("k"), PATIENCE).unwrap();
    let model = client.model().unwrap();
    Load { model, route: Endpoint::Chat, requests: 1, ignore_eos: false, ..load() }.run(&client).unwrap();
    let [(list, _), (chat, body)] = &mock.seen.lock().unwrap().clone()[..] else { panic!("two requests were due") };
    assert!(list.starts_with("GET /v1/models ") && chat.starts_with("POST /v1/chat/completions "));
    assert!([list, chat].iter().all(|head| head.contains("authorization: Bearer k")));
    assert!(body["model"] == "listed" && body["messages"][0]["content"].is_string() && body["ignore_eos"].is_null());
}

#[test]
fn a_bad_url_or_key_is_refused_before_anything_is_sent() {
    for (url, key) in [("127.0.0.1:1", "k"), ("", "k"), ("http://a:b@127.0.0.1:1", "k"), ("http://127.0.0.1:1", "a\nb")]
    {
        assert!(matches!(Client::new(url, Some(key), PATIENCE), Err(Error::BadInput(_))), "{url}");
    }
}
