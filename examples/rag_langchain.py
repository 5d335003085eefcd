"""LangChain indexes a text, retrieves, reranks and answers, all against one server.

    lookup serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    pip install langchain-openai langchain-cohere langchain-text-splitters
    python examples/rag_langchain.py "When must the dome be closed?"
"""

import argparse
import os
from pathlib import Path

import cohere
from langchain_cohere import CohereRerank
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("question")
parser.add_argument("--file", type=Path, default=Path(__file__).with_name("handbook.txt"))
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
args = parser.parse_args()
key = os.environ.get("LOOKUP_API_KEY", "unused")

# By default LangChain sends tiktoken's ids in place of the text, and only OpenAI's models understand those.
embeddings = OpenAIEmbeddings(
    model=args.embedder, base_url=f"{args.url}/v1", api_key=key, check_embedding_ctx_length=False
)
reranker = CohereRerank(model=args.reranker, client=cohere.ClientV2(key, base_url=args.url), top_n=2)
llm = ChatOpenAI(model=args.chat_model, base_url=f"{args.url}/v1", api_key=key, temperature=0, max_tokens=100)

splitter = RecursiveCharacterTextSplitter(chunk_size=200, chunk_overlap=0)
store = InMemoryVectorStore.from_texts(splitter.split_text(args.file.read_text("utf-8-sig")), embeddings)
passages = reranker.compress_documents(store.similarity_search(args.question, k=4), args.question)
for passage in passages:
    print(f"{passage.metadata['relevance_score']:6.2f}  {passage.page_content}")

prompt = ChatPromptTemplate([("user", "{context}\n\nAnswer from the text above. {question}")])
context = "\n\n".join(passage.page_content for passage in passages)
print((prompt | llm).invoke({"context": context, "question": args.question}).content)
