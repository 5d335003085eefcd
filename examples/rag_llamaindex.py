"""LlamaIndex indexes a text, retrieves, reranks and answers, all against one server.

    lookup serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    pip install llama-index-llms-openai-like llama-index-embeddings-openai-like \\
        llama-index-postprocessor-jinaai-rerank
    python examples/rag_llamaindex.py "When must the dome be closed?"
"""

import argparse
import os
from pathlib import Path

from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.jinaai_rerank import JinaRerank

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("question")
parser.add_argument("--file", type=Path, default=Path(__file__).with_name("handbook.txt"))
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
args = parser.parse_args()
key = os.environ.get("LOOKUP_API_KEY", "unused")
api = f"{args.url}/v1"

embedder = OpenAILikeEmbedding(model_name=args.embedder, api_base=api, api_key=key)
reranker = JinaRerank(model=args.reranker, base_url=api, api_key=key, top_n=2)
llm = OpenAILike(model=args.chat_model, api_base=api, api_key=key, is_chat_model=True, temperature=0, max_tokens=100)

paragraphs = args.file.read_text("utf-8-sig").split("\n\n")
index = VectorStoreIndex([TextNode(text=text.strip()) for text in paragraphs if text.strip()], embed_model=embedder)
answer = index.as_query_engine(llm=llm, similarity_top_k=4, node_postprocessors=[reranker]).query(args.question)
for passage in answer.source_nodes:
    print(f"{passage.score:6.2f}  {passage.text}")
print(answer)
