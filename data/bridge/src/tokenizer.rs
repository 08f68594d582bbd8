use crate::ffi::{attempt, reply, Buffer, Slice};
use crate::words::{encode_whole, Token, WordCache};
use tokenizers::{truncate_encodings, PostProcessor, Result, TruncationParams};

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

    fn encode_pair(&self, first: &str, second: Option<&str>, limit: usize) -> Result<Vec<u32>> {
        let last_step = self.pipeline.get_post_processor();
        let added = last_step.map_or(0, |step| step.added_tokens(second.is_some()));
        let first = self.pipeline.encode_fast(first, false)?;
        let second = second.map(|text| self.pipeline.encode_fast(text, false));
        let second = second.transpose()?;
        let room = TruncationParams {
            max_length: limit.saturating_sub(added),
            ..Default::default()
        };
        let is_cut = first.len() + second.as_ref().map_or(0, |text| text.len()) > room.max_length;
        let (mut first, mut second) = truncate_encodings(first, second, &room)?;
        for text in std::iter::once(&mut first).chain(&mut second) {
            text.take_overflowing();
        }
        let whole = self.pipeline.post_process(first, second, true)?;
        let tokens = whole.get_ids().iter().zip(whole.get_type_ids());
        Ok(std::iter::once(u32::from(is_cut))
            .chain(tokens.flat_map(|(&id, &kind)| [id, kind]))
            .collect())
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
extern "C" fn hone_tokenizer_encode_pair(
    tokenizer: &Tokenizer,
    first: Slice,
    second: Slice,
    has_second: bool,
    max_length: usize,
    out: &mut Buffer,
) -> bool {
    reply(out, || {
        let second = has_second.then_some(second.text()?);
        let values = tokenizer.encode_pair(first.text()?, second, max_length)?;
        Ok(values.into_iter().flat_map(u32::to_ne_bytes).collect())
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
