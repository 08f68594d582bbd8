// Trains a LoRA adapter on the server that HONE_SERVER names, and fetches it.
#include <client/client.h>
#include <client/local_inputs.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: fine_tune MODEL TRAIN_FILE OUTPUT_DIR\n";
    return 2;
  }
  hone::v1::Job job;
  hone::v1::JobSpec& spec = *job.mutable_spec();
  spec.set_model_name_or_path(argv[1]);
  spec.set_train_file(argv[2]);
  spec.set_lora_r(8);
  spec.set_logging_steps(1);

  const hone::client::Client client(hone::client::Endpoint::from_environment());
  const auto inputs = hone::client::find_local_inputs(job, hone::client::Models::kUpload);
  const std::string name = client.submit(job, inputs).name();
  job = client.watch(name, /*follow=*/true, [](const hone::v1::WatchJobResponse& news) {
    for (const hone::v1::Event& event : news.events()) {
      if (!event.has_metrics()) continue;
      std::cout << "step " << event.metrics().step() << ": loss " << event.metrics().loss() << '\n';
    }
  });
  if (job.state() != hone::v1::Job::SUCCEEDED) {
    std::cerr << name << " did not succeed: " << job.state_reason() << '\n';
    return 1;
  }
  client.download(job.result(), argv[3]);
  return 0;
} catch (const hone::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
