use crate::ffi::{attempt, reply, Buffer, Slice};
use tokenizers::Tokenizer;

#[no_mangle]
extern "C" fn hone_tokenizer_new(json: Slice, out: &mut Buffer) -> Option<Box<Tokenizer>> {
    attempt(out, || Ok(Box::new(Tokenizer::from_bytes(json.bytes())?)))
}

#[no_mangle]
extern "C" fn hone_tokenizer_free(_: Option<Box<Tokenizer>>) {}

#[no_mangle]
extern "C" fn hone_tokenizer_encode(
    tokenizer: &Tokenizer,
    text: Slice,
    add_special_tokens: bool,
    out: &mut Buffer,
) -> bool {
    reply(out, || {
        let encoding = tokenizer.encode(text.text()?, add_special_tokens)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens
            .flat_map(|(&id, &(begin, end))| [id, begin as u32, end as u32])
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
        Ok(tokenizer.decode(&ids, !keep_special_tokens)?.into_bytes())
    })
}
