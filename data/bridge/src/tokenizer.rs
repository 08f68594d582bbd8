use crate::ffi::{attempt, reply, Buffer, Slice};
use crate::words::{encode_whole, Token, WordCache};
use tokenizers::{PostProcessor, Result};

struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    words: Option<WordCache>,
}

impl Tokenizer {
    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        let last_step = self.pipeline.get_post_processor();
        let gains_tokens =
            add_special_tokens && last_step.is_some_and(|step| step.added_tokens(false) > 0);
        match &self.words {
            Some(words) if !gains_tokens => words.encode(&self.pipeline, text),
            _ => encode_whole(&self.pipeline, text, add_special_tokens),
        }
    }
}

#[no_mangle]
extern "C" fn hone_tokenizer_new(
    json: Slice,
    splits_special_tokens: bool,
    out: &mut Buffer,
) -> Option<Box<Tokenizer>> {
    attempt(out, || {
        let mut pipeline = tokenizers::Tokenizer::from_bytes(json.bytes())?;
        pipeline.set_encode_special_tokens(splits_special_tokens);
        let words = WordCache::new(&pipeline).filter(|_| !splits_special_tokens);
        Ok(Box::new(Tokenizer { pipeline, words }))
    })
}

#[no_mangle]
extern "C" fn hone_tokenizer_free(_: Option<Box<Tokenizer>>) {}

#[no_mangle]
extern "C" fn hone_tokenizer_id(tokenizer: &Tokenizer, token: Slice) -> i64 {
    let id = token
        .text()
        .ok()
        .and_then(|token| tokenizer.pipeline.token_to_id(token));
    id.map_or(-1, i64::from)
}

#[no_mangle]
extern "C" fn hone_tokenizer_encode(
    tokenizer: &Tokenizer,
    text: Slice,
    add_special_tokens: bool,
    out: &mut Buffer,
) -> bool {
    reply(out, || {
        let tokens = tokenizer.encode(text.text()?, add_special_tokens)?;
        Ok(tokens
            .into_iter()
            .flatten()
            .flat_map(u32::to_ne_bytes)
            .collect())
    })
}

#[no_mangle]
extern "C" fn hone_tokenizer_decode(
    tokenizer: &Tokenizer,
    ids: Slice,
    keep_special_tokens: bool,
    out: &mut Buffer,
) -> bool {
    reply(out, || {
        let words = ids.bytes().chunks_exact(4);
        let ids: Vec<u32> = words
            .map(|word| u32::from_ne_bytes([word[0], word[1], word[2], word[3]]))
            .collect();
        Ok(tokenizer
            .pipeline
            .decode(&ids, !keep_special_tokens)?
            .into_bytes())
    })
}
