//! Most words recur, so a tokenizer that treats each word alone need only see it once.

use aho_corasick::{AhoCorasick, MatchKind};
use quick_cache::sync::Cache;
use std::sync::Arc;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Result,
    SplitDelimiterBehavior, Tokenizer,
};

/// An id, and where its bytes begin and end in the text.
pub type Token = [u32; 3];

const WORDS_KEPT: usize = 200_000;
const LONGEST_KEPT: usize = 48;

/// Qwen's pattern, and but for the length of a number Llama 3's.
const KNOWN_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub fn encode_whole(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
) -> Result<Vec<Token>> {
    let encoding = tokenizer.encode(text, add_special_tokens)?;
    let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
    Ok(tokens
        .map(|(&id, &(begin, end))| [id, begin as u32, end as u32])
        .collect())
}

/// Cuts text around added tokens and before a space that follows a word, and remembers the pieces.
pub struct WordCache {
    added_tokens: AhoCorasick,
    known: Cache<String, Arc<[Token]>>,
}

impl WordCache {
    /// None, unless the tokenizer is known to make those same cuts itself.
    pub fn new(tokenizer: &Tokenizer) -> Option<Self> {
        let added = tokenizer.get_added_tokens_decoder();
        if !cuts_after_words(tokenizer) || added.values().any(reaches_across_words) {
            return None;
        }
        // The library finds the others later, in what these leave.
        let found_first = added.values().filter(|token| !token.normalized);
        Some(Self {
            added_tokens: AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(found_first.map(|token| &token.content))
                .ok()?,
            known: Cache::new(WORDS_KEPT),
        })
    }

    /// What `encode_whole` gives without special tokens.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for cuts in self.cuts(text).windows(2) {
            let at = cuts[0] as u32;
            let word = self.encode_word(tokenizer, &text[cuts[0]..cuts[1]])?;
            tokens.extend(
                word.iter()
                    .map(|&[id, begin, end]| [id, at + begin, at + end]),
            );
        }
        Ok(tokens)
    }

    fn cuts(&self, text: &str) -> Vec<usize> {
        let ends_word = |last: char| last.is_ascii_graphic() || last.is_alphanumeric();
        let spaces = text.match_indices(' ').map(|(at, _)| at);
        let mut cuts: Vec<usize> = spaces
            .filter(|&at| text[..at].ends_with(ends_word))
            .collect();
        for token in self.added_tokens.find_iter(text) {
            cuts.extend([token.start(), token.end()]);
        }
        cuts.extend([0, text.len()]);
        cuts.sort();
        cuts.dedup();
        cuts
    }

    fn encode_word(&self, tokenizer: &Tokenizer, word: &str) -> Result<Arc<[Token]>> {
        if let Some(tokens) = self.known.get(word) {
            return Ok(tokens);
        }
        let tokens: Arc<[Token]> = encode_whole(tokenizer, word, false)?.into();
        if word.len() <= LONGEST_KEPT {
            self.known.insert(word.to_owned(), tokens.clone());
        }
        Ok(tokens)
    }
}

fn reaches_across_words(token: &AddedToken) -> bool {
    let has_inner_space = token.content.trim_start_matches(' ').contains(' ');
    token.lstrip || token.rstrip || token.single_word || has_inner_space
}

/// Holds for the byte-level pipelines of GPT-2, SmolLM, Llama 3 and Qwen.
fn cuts_after_words(tokenizer: &Tokenizer) -> bool {
    use PreTokenizerWrapper::{ByteLevel, Digits, Sequence, Split};
    let steps = match tokenizer.get_pre_tokenizer() {
        Some(Sequence(steps)) => steps.as_ref(),
        Some(step) => std::slice::from_ref(step),
        None => &[],
    };
    let cuts = match steps {
        [ByteLevel(bytes)] | [Digits(_), ByteLevel(bytes)] => bytes.use_regex,
        [Split(split), ByteLevel(_)] => {
            split.behavior == SplitDelimiterBehavior::Isolated
                && matches!(&split.pattern, SplitPattern::Regex(pattern)
                    if pattern.replace("{1,3}", "") == KNOWN_PATTERN)
        }
        _ => false,
    };
    cuts && matches!(
        tokenizer.get_normalizer(),
        None | Some(NormalizerWrapper::NFC(_))
    ) && matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.dropout.is_none())
}
