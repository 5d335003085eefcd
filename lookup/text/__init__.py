"""Between text and tokens: the tokenizer, detokenizing, stop strings and grammars."""
