// blockgemm-server as a process: flags, signals and exit codes.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "absl/time/clock.h"
#include "proto/region.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class Process {
 public:
  // Returns when the server is ready, or has exited.
  explicit Process(std::vector<std::string> arguments) {
    const auto tests = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    arguments.insert(arguments.begin(),
                     {tests.parent_path() / "blockgemm-server", "--metrics-listen", ""});
    std::vector<char*> argv(arguments.size() + 1);
    std::ranges::transform(arguments, argv.begin(), [](std::string& each) { return each.data(); });
    std::array<int, 2> ends = {};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("no pipe");
    output_ = FileDescriptor(ends[0]);
    {
      const FileDescriptor input(ends[1]);
      posix_spawn_file_actions_t actions;
      posix_spawn_file_actions_init(&actions);
      posix_spawn_file_actions_adddup2(&actions, input.get(), STDERR_FILENO);
      const int error = posix_spawn(&id_, argv[0], &actions, nullptr, argv.data(), environ);
      posix_spawn_file_actions_destroy(&actions);
      if (error != 0) throw std::runtime_error("cannot start " + arguments[0]);
    }
    for (char c = 0; !log_.ends_with(" ready\n") && read(output_.get(), &c, 1) == 1;) log_ += c;
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (id_ != 0) Stop(SIGKILL);
  }

  void Signal(int signal) const { kill(id_, signal); }
  void Freeze() const {
    Signal(SIGSTOP);
    waitpid(id_, nullptr, WUNTRACED);
  }
  // The exit code, or -1 after a fatal signal. Signal 0 only waits.
  int Stop(int signal) {
    Signal(signal);
    int status = 0;
    waitpid(std::exchange(id_, 0), &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  const std::string& log() const { return log_; }
  std::string Address() const {
    const std::string_view label = "listening on ";
    const size_t start = log_.find(label) + label.size();
    return log_.substr(start, log_.find('\n', start) - start);
  }

 private:
  pid_t id_ = 0;
  FileDescriptor output_;
  std::string log_;
};

Client ConnectAndUpload(const Process& process, const ClientOptions& options = {}) {
  Client client = Must(Client::Connect(process.Address(), options));
  Must(client.Upload(UploadOf("w", Ones(ShapeOf(Format::kMxfp4, 16, 32)))));
  EXPECT_THAT(ValuesOf(Must(client.Gemm(Constant(1, 32, 6).On("w")))), Each(192));
  return client;
}

TEST(ServerProcess, ExitsWithZeroOnSigtermDespiteAnIdleStreamAndARegion) {
  Process process({"--listen", "127.0.0.1:0", "--shm", "--max-message-bytes", "8MiB"});
  EXPECT_THAT(process.log(), HasSubstr("info device "));
  const Client client = ConnectAndUpload(process, {.shm = true});
  EXPECT_EQ(Must(client.Info()).limits.max_message_bytes, 8 << 20);
  const auto stream = client.OpenStream();
  Must(stream->Send(Constant(1, 32, 6).On("w")));
  Must(stream->Receive().value().result);
  EXPECT_EQ(process.Stop(SIGTERM), 0);
  EXPECT_THAT(stream->Finish(), IsError(StatusCode::kUnavailable));
}

TEST(ServerProcess, KilledUnderAWaitingClientItLeavesAnError) {
  Process process({"--listen", "127.0.0.1:0", "--shm"});
  const Client client = ConnectAndUpload(process, {.shm = true});
  process.Freeze();
  auto answer =
      std::async(std::launch::async, [&] { return client.Gemm(Constant(1, 32, 6).On("w")); });
  absl::SleepFor(absl::Milliseconds(20));
  process.Stop(SIGKILL);
  EXPECT_THAT(answer.get().status(), IsError(StatusCode::kUnavailable));
}

TEST(ServerProcess, DoesNotShareAnAddress) {
  const std::string path = testing::TempDir() + "blockgemm-" + std::to_string(getpid()) + ".sock";
  for (const std::string& address : {std::string("127.0.0.1:0"), "unix:" + path}) {
    Process first({"--listen", address});
    Process second({"--listen", first.Address()});
    EXPECT_THAT(second.log(), HasSubstr("in use"));
    EXPECT_EQ(second.Stop(0), 1);
    ConnectAndUpload(first);
    EXPECT_EQ(first.Stop(SIGINT), 0);
  }
}

TEST(ServerProcess, RefusesBadFlags) {
  for (const auto& [flag, value] :
       {std::pair{"--device", "cuda:99"}, {"--listen", "localhost"}, {"--max-merge", "0"}}) {
    Process process({flag, value});
    ASSERT_THAT(process.log(), testing::AllOf(HasSubstr(value), testing::Not(HasSubstr("ready"))));
    EXPECT_GT(process.Stop(0), 0);
  }
}

}  // namespace
}  // namespace blockgemm::test
