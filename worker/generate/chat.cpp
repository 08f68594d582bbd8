#include "worker/generate/chat.h"

#include "common/base/stopwatch.h"
#include "data/chat/text_files.h"
#include "data/examples/row_tokenizer.h"
#include "data/prepare/prepare.h"
#include "worker/adapters/guest_adapter.h"
#include "worker/engine/layout_chooser.h"
#include "worker/generate/chat_answer.h"
#include "worker/generate/generator.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

// How long a job that must leave its device goes on with the answers that it has begun.
constexpr double kSecondsToFinish = 10;
// So many adapters stay on the device once nobody uses them.
constexpr std::size_t kMostIdleGuests = 8;

// The job's model or a guest adapter on it, with its own template and end tokens.
struct Speaker {
  Speaker(const Task& task, const models::Model& model, const std::string& guest_folder,
          const data::ImageLoader* images)
      : name(guest_folder),
        folder(guest_folder.empty() ? data::text_files_path(task.prepared_dir())
                                    : fs::path(guest_folder)),
        rows(folder, model.architecture(), task.job().spec(),
             {.now = std::time(nullptr), .reading = data::Reading::kPrompt, .images = images}),
        decoding(data::read_decoding(folder, model.architecture(), task.job())) {
    decoding.num_beams = 1;
    if (!guest_folder.empty()) guest.emplace(model, folder);
  }

  std::string name;
  fs::path folder;
  data::RowTokenizer rows;
  data::Decoding decoding;
  std::optional<adapters::GuestAdapter> guest;
};

// A chat whose answers are being written.
struct OpenChat {
  v1::Chat chat;
  std::shared_ptr<const Speaker> speaker;
  std::vector<std::int32_t> prompt;
  std::vector<ImageFeed::Held> images;
  data::Decoding decoding;
  std::optional<data::AnswerSplitter> splitter;
};

struct TooLong : Error {
  using Error::Error;
};

data::Decoding decoding_for(const OpenChat& open, const data::EncodedRow& row) {
  const v1::Generation& asked = open.chat.generation();
  data::Decoding decoding = open.speaker->decoding;
  if (std::ssize(open.prompt) >= decoding.max_length)
    throw TooLong(Code::kInvalidArgument,
                  fmt::format("the messages have {} tokens, which leaves no room for an answer "
                              "within a context of {}",
                              open.prompt.size(), decoding.max_length));
  decoding.sampling = asked;
  decoding.max_new_tokens = asked.has_max_new_tokens() ? asked.max_new_tokens() : INT32_MAX;
  if (asked.has_repetition_penalty()) decoding.repetition_penalty = asked.repetition_penalty();
  for (const auto& token : {row.end_token, row.call_end_token}) {
    if (token) decoding.end_tokens.push_back(*token);
  }
  if (!asked.stop().empty())
    decoding.stop_strings =
        std::make_shared<data::StopStrings>(std::vector(asked.stop().begin(), asked.stop().end()),
                                            data::AnyTokenizer(open.speaker->rows.tokenizer()));
  return decoding;
}

Ids text_after_images(Ids prompt) {
  return prompt.last(std::ranges::find_if(prompt.rbegin(), prompt.rend(), data::is_image_id) -
                     prompt.rbegin());
}

data::AnswerSplitter splitter_for(const OpenChat& open, const Json& row) {
  constexpr std::size_t kTokensOfEnd = 16;
  std::set<std::string> tools;
  for (const Json& tool : row.value("tools", Json::array())) tools.insert(data::tool_name(tool));
  const Ids text = text_after_images(open.prompt);
  const Ids end = text.last(std::min(text.size(), kTokensOfEnd));
  const auto& stops = open.decoding.stop_strings;
  return {open.speaker->rows.tokenizer().decode(end, true), tools,
          stops ? stops->strings() : std::vector<std::string>()};
}

class ChatRoom {
 public:
  ChatRoom(const Task& task, const Engine& engine, const arch::GenerationLimits& limits)
      : task_(task), model_(engine.model), feed_(engine.images), generator_(engine, limits) {
    if (const auto& vision = model_.architecture().vision)
      images_.emplace(*vision,
                      data::read_image_settings(data::text_files_path(task.prepared_dir())),
                      std::nullopt);
  }

  bool is_idle() const { return generator_.is_idle(); }
  internal::ChatPieces take_pieces() { return std::exchange(pieces_, {}); }

  // A chat that cannot be answered harms no other.
  void admit(const internal::ChatOrders::Order& order) try {
    const auto open = std::make_shared<OpenChat>(order.chat(), speaker(order.adapter_folder()));
    const Json typed = parse_object(open->chat.row(), "");
    const data::RowTokenizer& rows = open->speaker->rows;
    data::EncodedRow row =
        rows.encode(rows.form().read_one(typed.get_ref<const data::TypedRow&>()));
    data::renumber_images(row.examples, row.images, [&](const data::RowImage& image) {
      return *open->images.emplace_back(feed_.hold(image));
    });
    open->prompt = row.examples.front().ids;
    open->decoding = decoding_for(*open, row);
    open->splitter = splitter_for(*open, typed);
    const auto& guest = open->speaker->guest;
    for (std::int32_t index = 0; index < std::max(open->decoding.sampling.n(), 1); ++index) {
      const Generator::Id id = generator_.add(
          {open->prompt, &open->decoding, ops::derive(ops::derive(0, open->chat.seed()), index),
           guest ? &guest->terms() : nullptr});
      answers_.emplace(
          id, Writing{open, index, ChatAnswer(rows.tokenizer(), *open->splitter, open->prompt)});
    }
  } catch (const Error& error) {
    v1::ChatPiece& piece = *pieces_.add_pieces();
    piece.set_chat_id(order.chat().id());
    piece.set_end(dynamic_cast<const TooLong*>(&error) ? v1::ChatPiece::TOO_LONG
                                                       : v1::ChatPiece::REFUSED);
    piece.set_refusal(to_error(error).what());
  }

  void drop(const std::string& chat_id) {
    std::erase_if(answers_, [&](const auto& entry) {
      const bool is_dropped = entry.second.open->chat.id() == chat_id;
      if (is_dropped) generator_.cancel(entry.first);
      return is_dropped;
    });
  }

  void step() {
    std::vector<Generator::Id> ended;
    generator_.step([&](Generator::Id id, const Answer& answer, bool has_ended) {
      Writing& writing = answers_.at(id);
      v1::ChatPiece piece = writing.answer.advance(answer, has_ended);
      if (has_ended) ended.push_back(id);
      if (piece.ByteSizeLong() == 0) return;
      while (writing.open->chat.one_call() && piece.tool_calls_size() > 1)
        piece.mutable_tool_calls()->RemoveLast();
      piece.set_chat_id(writing.open->chat.id());
      piece.set_index(writing.index);
      *pieces_.add_pieces() = std::move(piece);
    });
    for (const Generator::Id id : ended) answers_.erase(id);
  }

 private:
  struct Writing {
    std::shared_ptr<const OpenChat> open;
    std::int32_t index;
    ChatAnswer answer;
  };

  std::shared_ptr<const Speaker> speaker(const std::string& guest_folder) {
    const auto known = std::ranges::find(speakers_, guest_folder, &Speaker::name);
    if (known != speakers_.end()) {
      speakers_.splice(speakers_.begin(), speakers_, known);
    } else {
      speakers_.push_front(
          std::make_shared<Speaker>(task_, model_, guest_folder, images_ ? &*images_ : nullptr));
    }
    const std::shared_ptr<const Speaker> chosen = speakers_.front();
    std::size_t idle = 0;
    speakers_.remove_if(
        [&](const auto& other) { return other.use_count() == 1 && ++idle > kMostIdleGuests; });
    return chosen;
  }

  const Task& task_;
  const models::Model& model_;
  ImageFeed& feed_;
  std::optional<data::ImageLoader> images_;
  // The last to be asked comes first.
  std::list<std::shared_ptr<const Speaker>> speakers_;
  std::map<Generator::Id, Writing> answers_;
  Generator generator_;
  internal::ChatPieces pieces_;
};

}  // namespace

void run_chats(const Task& task, Reporter& reporter, KeptWeights& kept) {
  const parallel::Ranks alone;
  const Device device = agree_on(configure_device(task), alone);
  const LoadedModel model(task, device, alone, kept, reporter);
  ChatRoom room(task, model.engine(),
                LayoutChooser(task, model, device, reporter).generation_limits());
  // From now on, the worker asks it to leave and does not kill it.
  reporter.step_finished(0);

  for (Stopwatch since_asked;;) {
    const internal::ChatOrders news = reporter.take_chats(/*may_wait=*/room.is_idle());
    if (news.leave()) return;
    if (!reporter.must_yield()) {
      since_asked = {};
      for (const internal::ChatOrders::Order& order : news.orders()) room.admit(order);
    } else if (room.is_idle() || since_asked.seconds() > kSecondsToFinish) {
      throw Yielded();
    }
    for (const std::string& id : news.dropped_ids()) room.drop(id);
    if (!room.is_idle()) room.step();
    if (const auto gained = room.take_pieces(); !gained.pieces().empty())
      reporter.answer_chats(gained);
  }
}

}  // namespace hone::train
