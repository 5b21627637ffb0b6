// blockgemm._core: client/core for Python. _core.pyi is its contract.
// The links beside this file let a source distribution build without the rest of the repository.
#include <exception>
#include <optional>
#include <string>

#include "binding.h"
#include "client/core/dialogue.h"
#include "client/core/replicas.h"
#include "client/core/stream.h"
#include "hook.h"
#include "placement.h"

namespace blockgemm::python {
namespace {

using core::Dialogue;
using core::Patience;
using core::Replicas;
using core::Reply;
using core::Server;
using core::Status;
using core::Stream;

// The region of an in-place call, which views of its memory keep alive.
struct OwnRegion {
  explicit OwnRegion(std::shared_ptr<Server> server) : server(std::move(server)) {}
  // A forked child shares the socket. It must neither keep the region open nor end it.
  ~OwnRegion() {
    if (region != nullptr && process == getpid()) region->channel().HangUp();
  }

  const std::shared_ptr<Server> server;
  std::unique_ptr<core::Region> region;
  const pid_t process = getpid();
};

PyObject* None() { return Py_NewRef(Py_None); }

std::string_view BytesIn(PyObject* bytes) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  Checked(PyBytes_AsStringAndSize(bytes, &data, &size) == 0);
  return {data, static_cast<size_t>(size)};
}

PyObject* BytesOf(std::string_view bytes) {
  return PyBytes_FromStringAndSize(bytes.data(), std::ssize(bytes));
}

PyObject* MemberOf(Server& server) {
  return Checked(Py_BuildValue("sNN", server.address().c_str(), PyLong_FromVoidPtr(&server),
                               Handle<Server>::Wrap(server.shared_from_this())));
}

PyObject* AnswerOf(const Reply& reply) {
  return Py_BuildValue("NNs", BytesOf(reply.message),
                       reply.storage == nullptr ? None() : BufferOf(reply.storage, reply.y),
                       reply.notice.c_str());
}

PyObject* Setup(PyObject* make_error) {
  Install(make_error);
  return None();
}

PyObject* Heed() { return Handle<Event>::Wrap(HeedCancellation()); }

PyObject* Signal(PyObject* handle) {
  Handle<Event>::Unwrap(handle)->Signal();
  return None();
}

PyObject* Connect(PyObject* address, PyObject* shm, PyObject* authorization, PyObject* server_name,
                  PyObject* tls, PyObject* copies) {
  core::Options options = {.credentials = {.authorization = std::string(TextIn(authorization)),
                                           .server_name = std::string(TextIn(server_name))},
                           .shm = shm == Py_True,
                           .copies = PyLong_AsSize_t(copies)};
  if (tls != Py_None) {
    const auto pem = [tls](int i) {
      return std::string(BytesIn(Checked(PyTuple_GetItem(tls, i))));
    };
    Check(options.credentials.UseTls({pem(0), pem(1), pem(2)}));
  }
  const std::string_view text = TextIn(address);
  const Patience patience = PatienceOf(Py_None);
  std::shared_ptr<Replicas> replicas;
  Check(WithoutGil([&] { return Replicas::Open(text, options, patience, replicas); }));
  return Py_BuildValue("NN", Handle<Replicas>::Wrap(replicas),
                       replicas->only() == nullptr ? None() : MemberOf(*replicas->only()));
}

PyObject* Close(PyObject* handle) {
  Replicas& replicas = *Handle<Replicas>::Unwrap(handle);
  Check(WithoutGil([&] {
    replicas.Close();
    return Status();
  }));
  return None();
}

PyObject* Members(PyObject* handle) {
  Replicas& replicas = *Handle<Replicas>::Unwrap(handle);
  const Patience patience = PatienceOf(Py_None);
  Replicas::Members members;
  Check(WithoutGil([&] { return replicas.Resolve(patience, members); }));
  PyObject* list = Checked(PyList_New(std::ssize(members)));
  for (int i = 0; i < std::ssize(members); ++i) PyList_SetItem(list, i, MemberOf(*members[i]));
  return list;
}

PyObject* Any(PyObject* handle, PyObject* attempt) {
  Replicas& replicas = *Handle<Replicas>::Unwrap(handle);
  const Patience patience = PatienceOf(Py_None);
  const auto call_back = [attempt](Server& server) {
    return WithGil([&] {
      const Owned result(Checked(PyObject_CallFunction(attempt, "(N)", MemberOf(server))),
                         Py_DecRef);
      int code = 0;
      PyObject* message = nullptr;
      Checked(PyArg_ParseTuple(result.get(), "iU", &code, &message));
      return Status{core::CodeOf(code), std::string(TextIn(message))};
    });
  };
  Check(WithoutGil([&] { return replicas.Any(patience, call_back); }));
  return None();
}

PyObject* Call(PyObject* handle, PyObject* call, PyObject* out, PyObject* timeout) {
  Replicas& replicas = *Handle<Replicas>::Unwrap(handle);
  const CallArgument request(call);
  View view;
  core::Output output = {.exact = true};
  if (out != Py_None) output.bytes = view.Open(out, PyBUF_WRITABLE);
  const Patience patience = PatienceOf(timeout);
  Reply reply;
  Check(WithoutGil([&] { return replicas.Call(request.get(), output, patience, reply); }));
  return AnswerOf(reply);
}

PyObject* NewHook(PyObject* handle) {
  return PyLong_FromVoidPtr(MakeHook(Handle<Replicas>::Unwrap(handle)));
}

PyObject* Ask(PyObject* handle, PyObject* method, PyObject* request, PyObject* timeout) {
  Server& server = *Handle<Server>::Unwrap(handle);
  const std::string_view name = TextIn(method);
  const std::string_view bytes = BytesIn(request);
  const Patience patience = PatienceOf(timeout);
  std::string response;
  Check(WithoutGil([&] { return server.Ask(name, bytes, patience, response); }));
  return BytesOf(response);
}

PyObject* Exchange(PyObject* handle, PyObject* method, PyObject* requests, PyObject* timeout) {
  Server& server = *Handle<Server>::Unwrap(handle);
  const std::string_view name = TextIn(method);
  const Patience patience = PatienceOf(timeout);
  core::Rpc rpc;
  Check(WithoutGil([&] { return server.Start(name, patience, rpc); }));
  while (!rpc->ended()) {
    const Owned request(PyIter_Next(requests), Py_DecRef);
    Checked(PyErr_Occurred() == nullptr);
    if (request == nullptr) break;
    const std::array pieces = {core::AsBytes(BytesIn(request.get()))};
    Check(WithoutGil([&] {
      BLOCKGEMM_TRY(patience.Check());  // A server that keeps up never makes this wait.
      return rpc->Send(pieces, /*last=*/false, patience);
    }));
    rpc->Tend();  // A refusal should stop an upload now, not when the window has filled.
  }
  rpc->CloseSend();
  Owned responses(Checked(PyList_New(0)), Py_DecRef);
  while (true) {
    std::optional<Reply> reply;
    Check(WithoutGil([&] { return rpc->Receive(reply, patience); }));
    if (!reply) return responses.release();
    const Owned bytes(Checked(BytesOf(reply->message)), Py_DecRef);
    Checked(PyList_Append(responses.get(), bytes.get()) == 0);
  }
}

PyObject* OpenDialogue(PyObject* handle, PyObject* method, PyObject* timeout) {
  Server& server = *Handle<Server>::Unwrap(handle);
  const std::string_view name = TextIn(method);
  const Patience patience = PatienceOf(timeout);
  const auto dialogue = std::make_shared<Dialogue>();
  Check(WithoutGil([&] { return dialogue->Open(server, name, patience); }));
  return Handle<Dialogue>::Wrap(dialogue);
}

PyObject* AskIn(PyObject* handle, PyObject* request, PyObject* timeout) {
  Dialogue& dialogue = *Handle<Dialogue>::Unwrap(handle);
  const std::string_view bytes = BytesIn(request);
  const Patience patience = PatienceOf(timeout);
  std::string response;
  Check(WithoutGil([&] { return dialogue.Ask(bytes, patience, response); }));
  return BytesOf(response);
}

PyObject* CloseDialogue(PyObject* handle, PyObject* timeout) {
  Dialogue& dialogue = *Handle<Dialogue>::Unwrap(handle);
  const Patience patience = PatienceOf(timeout);
  Check(WithoutGil([&] { return dialogue.Close(patience); }));
  return None();
}

PyObject* OpenStream(PyObject* handle, PyObject* timeout) {
  // stream.py's window bounds the replies, so a caller that pauses does not stall the server.
  const auto stream =
      std::make_shared<Stream>(Handle<Server>::Unwrap(handle), core::Backlog::kCaller);
  const Patience patience = PatienceOf(timeout);
  Check(WithoutGil([&] { return stream->Open(patience); }));
  return Handle<Stream>::Wrap(stream);
}

PyObject* Send(PyObject* handle, PyObject* call, PyObject* timeout) {
  Stream& stream = *Handle<Stream>::Unwrap(handle);
  const CallArgument request(call);
  const Patience patience = PatienceOf(timeout);
  Check(WithoutGil([&] { return stream.Send(request.get(), {}, patience); }));
  return None();
}

PyObject* Receive(PyObject* handle, PyObject* timeout) {
  Stream& stream = *Handle<Stream>::Unwrap(handle);
  const Patience patience = PatienceOf(timeout);
  std::optional<Reply> reply;
  Check(WithoutGil([&] { return stream.Receive(reply, patience); }));
  if (!reply) return None();
  const auto id = static_cast<unsigned long long>(reply->id());  // NOLINT(google-runtime-int)
  return Py_BuildValue("KON", id, reply->error().ok() ? Py_True : Py_False, AnswerOf(*reply));
}

PyObject* CloseSend(PyObject* handle) {
  Handle<Stream>::Unwrap(handle)->CloseSend();
  return None();
}

PyObject* Cancel(PyObject* handle) {
  Handle<Stream>::Unwrap(handle)->Cancel();
  return None();
}

PyObject* OpenRegion(PyObject* handle) {
  const auto own = std::make_shared<OwnRegion>(Handle<Server>::Unwrap(handle));
  const Patience patience = PatienceOf(Py_None);
  Check(WithoutGil([&] { return own->server->OpenRegion(0, patience, own->region); }));
  return Py_BuildValue("NN", Handle<OwnRegion>::Wrap(own), BufferOf(own, own->region->data()));
}

PyObject* CallIn(PyObject* handle, PyObject* call, PyObject* reserved, PyObject* timeout) {
  const OwnRegion& own = *Handle<OwnRegion>::Unwrap(handle);
  const CallArgument request(call);
  const size_t bytes = PyLong_AsSize_t(reserved);
  const Patience patience = PatienceOf(timeout);
  Reply reply;
  Check(WithoutGil(
      [&] { return own.server->CallIn(*own.region, request.get(), bytes, patience, reply); }));
  return Py_BuildValue("Nnn", BytesOf(reply.message), reply.y.data() - own.region->data().data(),
                       std::ssize(reply.y));
}

template <typename... Arguments>
constexpr size_t ArityOf(PyObject* (* /*function*/)(Arguments...)) {
  return sizeof...(Arguments);
}

template <auto kFunction>
PyObject* Entry(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr size_t kArity = ArityOf(kFunction);
  if (count != kArity) return PyErr_Format(PyExc_TypeError, "it takes %zu arguments", kArity);
  try {
    return [arguments]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return kFunction(arguments[kIndex]...);
    }
    (std::make_index_sequence<kArity>());
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

template <auto kFunction>
PyMethodDef Define(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Entry<kFunction>)),
          METH_FASTCALL};
}

PyObject* CreateModule() {
  static std::array functions = {Define<Setup>("setup"),
                                 Define<Heed>("heed"),
                                 Define<Signal>("signal"),
                                 Define<Connect>("connect"),
                                 Define<Close>("close"),
                                 Define<Members>("members"),
                                 Define<Any>("any"),
                                 Define<Call>("call"),
                                 Define<NewHook>("new_hook"),
                                 Define<Ask>("ask"),
                                 Define<Exchange>("exchange"),
                                 Define<OpenDialogue>("open_dialogue"),
                                 Define<AskIn>("ask_in"),
                                 Define<CloseDialogue>("close_dialogue"),
                                 Define<OpenStream>("open_stream"),
                                 Define<Send>("send"),
                                 Define<Receive>("receive"),
                                 Define<CloseSend>("close_send"),
                                 Define<Cancel>("cancel"),
                                 Define<OpenRegion>("open_region"),
                                 Define<CallIn>("call_in"),
                                 Define<OpenPlacement>("open_placement"),
                                 Define<Place>("place"),
                                 Define<Reread>("reread"),
                                 Define<ListFor>("list_for"),
                                 PyMethodDef{}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "blockgemm._core", nullptr, -1,
                                   functions.data()};
  return PyModule_Create(&definition);
}

}  // namespace
}  // namespace blockgemm::python

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): Python's choice.
PyMODINIT_FUNC PyInit__core() { return blockgemm::python::CreateModule(); }
