"""A real embedding model and a real reranker, through the `openai` client and through LangChain."""

from collections.abc import Iterator

import numpy
import openai
import pytest
from conftest import MODEL, serving
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who is the captain of the ferry?"
TEXTS = [
    "The café on the quay sells crêpes until noon.",
    "The captain of the ferry is Marta Olsen.",
    "Gulls nest on the lighthouse in spring.",
]
LONG = "The ferry leaves at nine. " * 120
# From sentence-transformers 6.3.0: the first values of `encode` and the scores of `predict`, for TEXTS and LONG.
VECTOR_STARTS = [[-0.0055, 0.03, -0.014], [-0.0193, 0.0535, 0.009], [0.0192, -0.0206, 0.0554], [0.045, -0.0187, 0.0693]]
SCORES = [-10.943, 10.774, -11.293, -7.003]


@pytest.fixture(scope="module")
def embedder() -> Iterator[openai.OpenAI]:
    with serving(model=EMBEDDER, context=None) as client:
        yield client


def test_vectors_are_those_of_sentence_transformers_alone_and_in_a_batch(embedder: openai.OpenAI) -> None:
    texts = [*TEXTS, LONG]
    with pytest.raises(openai.BadRequestError, match=r"256 tokens, but `input\[3\]`"):
        embedder.embeddings.create(model=EMBEDDER, input=texts)
    batch = embedder.embeddings.create(model=EMBEDDER, input=texts, extra_body={"truncate_prompt_tokens": -1})
    vectors = numpy.array([entry.embedding for entry in batch.data], numpy.float32)
    assert vectors.shape == (4, 384)
    assert vectors[:, :3] == pytest.approx(numpy.array(VECTOR_STARTS), abs=2e-3)
    alone = embedder.embeddings.create(model=EMBEDDER, input=TEXTS[1], encoding_format="float")
    assert numpy.array(alone.data[0].embedding, numpy.float32).tobytes() == vectors[1].tobytes()
    short = embedder.embeddings.create(model=EMBEDDER, input=TEXTS[1], dimensions=64).data[0].embedding
    assert short == pytest.approx(vectors[1, :64] / numpy.linalg.norm(vectors[1, :64]), abs=1e-6)


def test_a_reranker_scores_as_a_cross_encoder_does() -> None:
    body = {"model": RERANKER, "query": QUERY, "documents": [*TEXTS, LONG], "truncate_prompt_tokens": -1}
    with serving(model=RERANKER, context=None) as client:
        results = client.post("/rerank", body=body, cast_to=dict[str, object])["results"]
        with pytest.raises(openai.BadRequestError, match="/v1/rerank"):
            client.chat.completions.create(model=RERANKER, messages=[{"role": "user", "content": QUERY}])
    assert isinstance(results, list)
    assert results[0]["document"]["text"] == TEXTS[1]
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores == pytest.approx(dict(enumerate(SCORES)), abs=0.1)


def test_langchain_answers_from_documents(embedder: openai.OpenAI, client: openai.OpenAI) -> None:
    def reaching(server: openai.OpenAI) -> dict[str, object]:
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return {"base_url": str(server.base_url), "api_key": "unused", "http_client": http_client}

    store = InMemoryVectorStore(
        OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **reaching(embedder))
    )
    store.add_documents([Document(text) for text in TEXTS])
    (found,) = store.as_retriever(search_kwargs={"k": 1}).invoke(QUERY)
    chat = ChatOpenAI(model=MODEL, temperature=0, max_completion_tokens=20, **reaching(client))
    assert "Olsen" in chat.invoke(f"{found.page_content}\n\nAnswer from the text above. {QUERY}").text
