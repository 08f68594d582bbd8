#include "common/base/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "common/base/error.h"

namespace hone {

Process::Process(const fs::path& program, std::vector<std::string> arguments, Descriptor passed) {
  arguments.insert(arguments.begin(), program.string());
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  std::vector<char*> variables;
  for (char** variable = environ; *variable; ++variable) {
    if (!std::string_view(*variable).starts_with("HONE_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  const pid_t parent = ::getpid();
  pid_ = ::fork();
  if (pid_ < 0) fail_with_errno("cannot start " + program.string());
  if (pid_ > 0) return;

  // Other threads may hold locks in this copy of the process: only system calls from here on.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setpgid(0, 0);
  sigset_t none;
  sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  ::signal(SIGTTOU, SIG_IGN);
  ::signal(SIGTERM, SIG_IGN);
  if (passed.get() >= 0) {
    ::dup2(passed.get(), kPassedDescriptor);
    ::fcntl(kPassedDescriptor, F_SETFD, 0);
  }
  if (::getppid() == parent) ::execve(argv[0], argv.data(), variables.data());
  ::_exit(127);
}

Process::~Process() {
  signal(SIGKILL);
  if (!status_) ::waitpid(pid_, nullptr, 0);
}

void Process::signal(int number) {
  const std::lock_guard lock(mutex_);
  if (!status_) ::kill(pid_, number);
}

bool Process::running() {
  const std::lock_guard lock(mutex_);
  int status = 0;
  if (!status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
  return !status_;
}

std::string Process::wait() {
  // Leaving the child unreaped keeps its id from being reused while `signal` can still name it.
  siginfo_t ignored{};
  while (running()) ::waitid(P_PID, pid_, &ignored, WEXITED | WNOWAIT);
  const int status = status_.value_or(0);
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was ended by SIG{}", sigabbrev_np(WTERMSIG(status)));
}

}  // namespace hone
