// Tokens, TLS, and the addresses that need them.
#include "server/fronts/rpc/security.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "absl/strings/str_cat.h"
#include "proto/wire/convert.h"
#include "proto/wire/framing.h"
#include "tests/server/raw_caller.h"
#include "tests/server/scratch.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using server::Role;
using server::Tokens;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// The paths of all that the server offers, but health.
std::vector<std::string> EveryMethod() {
  std::vector<std::string> paths(kReflection.begin(), kReflection.end());
  const auto& service = *v1::GemmRequest::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    paths.push_back(MethodPath(std::string(service.method(i)->name())));
  }
  return paths;
}

class Guarded : public testing::Test {
 protected:
  Scratch scratch_;
  TestServer host_{{.shm = true,
                    .share_weights = true,
                    .token_file = scratch_.Write("tokens", "own\nuse compute\n")}};
  RawCaller call_{host_.server->addresses().front()};
};

TEST_F(Guarded, EveryMethodButHealthRefusesAMissingOrWrongToken) {
  for (const std::string& path : EveryMethod()) {
    for (const char* header : {"", "own", "Bearer", "Bearer ow", "Bearer owner", "Basic own",
                               "Bearer OWN", "Bearer use compute", "Bearer compute"}) {
      EXPECT_THAT(call_(path, "", header).status(), IsError(StatusCode::kUnauthenticated))
          << path << " with " << header;
    }
  }
  EXPECT_EQ(Must(call_(kHealthCheck)), kServing);
  EXPECT_EQ(host_.Metric("blockgemm_shm_regions"), 0);
  EXPECT_EQ(host_.Metric(R"(blockgemm_rpcs_total{code="UNAUTHENTICATED",method="Gemm"})"), 9);
}

TEST_F(Guarded, AComputeTokenMayDoAllButChangeWeightsAndTactics) {
  std::vector<std::string> denied;
  for (const std::string& path : EveryMethod()) {
    const StatusCode as_owner = call_(path, "", "bearer own").status().code();
    EXPECT_THAT(as_owner, testing::AnyOf(StatusCode::kOk, StatusCode::kInvalidArgument)) << path;
    const StatusCode as_user = call_(path, "", "Bearer use").status().code();
    if (as_user == StatusCode::kPermissionDenied) {
      denied.push_back(path);
    } else {
      EXPECT_EQ(as_user, as_owner) << path;
    }
  }
  EXPECT_THAT(denied, ElementsAre(MethodPath("UploadWeights"), MethodPath("UploadLocally"),
                                  MethodPath("DeleteWeights"), MethodPath("UpdateModel"),
                                  MethodPath("DeleteModel"), MethodPath("OpenMapping")));

  v1::TuneRequest tune;
  Encode(TacticQuery{.weight = ShapeOf(Format::kMxfp4, 16, 32)}, *tune.mutable_problem());
  EXPECT_THAT(call_(MethodPath("Tune"), tune.SerializeAsString(), "Bearer use").status(),
              IsError(StatusCode::kPermissionDenied));
  Must(call_(MethodPath("Tune"), tune.SerializeAsString(), "Bearer own"));

  Must(
      host_.Connect({.token = "own"}).Upload(UploadOf("w", Ones(ShapeOf(Format::kMxfp4, 16, 32)))));
  tune.mutable_problem()->set_weight("w");
  Must(call_(MethodPath("Tune"), tune.SerializeAsString(), "Bearer use"));
  tune.set_keep(true);
  EXPECT_THAT(call_(MethodPath("Tune"), tune.SerializeAsString(), "Bearer use").status(),
              IsError(StatusCode::kPermissionDenied));
  Must(call_(MethodPath("Tune"), tune.SerializeAsString(), "Bearer own"));
}

TEST_F(Guarded, ACallerIsRefusedBeforeItSendsARequest) {
  for (const std::string& path : EveryMethod()) {
    grpc::ClientContext context;
    EXPECT_THAT(FromGrpc(call_.Open(path, context)->Finish()),
                IsError(StatusCode::kUnauthenticated));
  }
}

TEST(TokenFile, TakesWhatEditorsSave) {
  const Tokens tokens =
      Must(Tokens::Parse("\xEF\xBB\xBF"
                         "first\r\n\n# a note\n  second\tcompute \r\nfirst\nla/s+t="));
  EXPECT_EQ(tokens.RoleOf("Bearer first"), Role::kOwner);
  EXPECT_EQ(tokens.RoleOf("Bearer second"), Role::kCompute);
  EXPECT_EQ(tokens.RoleOf("Bearer la/s+t="), Role::kOwner);
  for (const char* other : {"", "Bearer ", "Bearer #", "Bearer # a note"}) {
    EXPECT_EQ(tokens.RoleOf(other), std::nullopt) << other;
  }
}

TEST(TokenFile, ErrorsNameTheLineAndNoToken) {
  for (const char* line : {"secret secret", "secret Compute", "secret compute secret", " compute",
                           "secret\xC3\xA9", "secret0 compute"}) {
    const absl::Status status = Tokens::Parse(absl::StrCat("secret0\n", line)).status();
    EXPECT_THAT(status, IsInvalid("--token-file", "line 2")) << line;
    EXPECT_THAT(status.ToString(), Not(HasSubstr("secret")));
  }
  EXPECT_THAT(Tokens::Parse("\n# none yet\n").status(), IsInvalid("no token"));
  const Scratch scratch;
  for (const std::string& path : {scratch.path(), scratch.path() + "/missing"}) {
    EXPECT_THAT(server::LoadSecurity({.token_file = path}).status(),
                IsInvalid("cannot read", path));
  }
}

// A self-signed certificate for 127.0.0.1, and so its own CA.
struct Identity {
  Identity() {
    EVP_PKEY* pair = EVP_EC_gen("P-256");
    X509* x509 = X509_new();
    X509_set_version(x509, X509_VERSION_3);
    X509_gmtime_adj(X509_getm_notBefore(x509), -3600);
    X509_gmtime_adj(X509_getm_notAfter(x509), 3600);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(x509), "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>("test"), -1, -1, 0);
    X509_set_issuer_name(x509, X509_get_subject_name(x509));
    X509_set_pubkey(x509, pair);
    X509_EXTENSION* names =
        X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, "IP:127.0.0.1");
    X509_add_ext(x509, names, -1);
    X509_sign(x509, pair, EVP_sha256());
    certificate = Pem([&](BIO* out) { PEM_write_bio_X509(out, x509); });
    key = Pem([&](BIO* out) {
      PEM_write_bio_PrivateKey(out, pair, nullptr, nullptr, 0, nullptr, nullptr);
    });
    X509_EXTENSION_free(names);
    X509_free(x509);
    EVP_PKEY_free(pair);
    certificate_file = scratch.Write("cert.pem", certificate);
    key_file = scratch.Write("key.pem", key);
  }

  static std::string Pem(absl::FunctionRef<void(BIO*)> write) {
    BIO* out = BIO_new(BIO_s_mem());
    write(out);
    std::string text(BIO_ctrl_pending(out), '\0');
    BIO_read(out, text.data(), static_cast<int>(text.size()));
    BIO_free(out);
    return text;
  }

  Scratch scratch;
  std::string certificate;
  std::string key;
  std::string certificate_file;
  std::string key_file;
};

class Tls : public testing::Test {
 protected:
  static absl::Status Info(const TestServer& host,
                           const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
    return RawCaller(host.server->addresses().front(), credentials)(MethodPath("GetServerInfo"))
        .status();
  }
  std::shared_ptr<grpc::ChannelCredentials> As(const Identity& client) const {
    return grpc::SslCredentials({server_.certificate, client.key, client.certificate});
  }

  Identity server_;
  Identity client_;
  Identity stranger_;
  server::Options options_ = {.tls_cert = server_.certificate_file, .tls_key = server_.key_file};
};

TEST_F(Tls, ProvesTheServerAndRefusesPlainText) {
  const TestServer host(options_);
  EXPECT_EQ(Info(host, grpc::SslCredentials({server_.certificate})), absl::OkStatus());
  EXPECT_THAT(Info(host, grpc::SslCredentials({stranger_.certificate})),
              IsError(StatusCode::kUnavailable));
  EXPECT_THAT(Info(host, grpc::InsecureChannelCredentials()), IsError(StatusCode::kUnavailable));
}

TEST_F(Tls, WithAClientCaAdmitsOnlyItsClients) {
  options_.tls_client_ca = client_.certificate_file;
  const TestServer host(options_);
  EXPECT_EQ(Info(host, As(client_)), absl::OkStatus());
  EXPECT_THAT(Info(host, As(stranger_)), IsError(StatusCode::kUnavailable));
  EXPECT_THAT(Info(host, grpc::SslCredentials({server_.certificate})),
              IsError(StatusCode::kUnavailable));
}

TEST_F(Tls, AClientCertificateDoesNotStandInForAToken) {
  options_.tls_client_ca = client_.certificate_file;
  options_.token_file = server_.scratch.Write("tokens", "own");
  EXPECT_THAT(Info(TestServer(options_), As(client_)), IsError(StatusCode::kUnauthenticated));
}

TEST_F(Tls, BadFilesAreNamed) {
  const auto load = [](const std::string& cert, const std::string& key, const std::string& ca) {
    return server::LoadSecurity({.tls_cert = cert, .tls_key = key, .tls_client_ca = ca}).status();
  };
  const std::string& cert = server_.certificate_file;
  const std::string& key = server_.key_file;
  EXPECT_THAT(load(cert, "", ""), IsInvalid("--tls-key"));
  EXPECT_THAT(load("", "", cert), IsInvalid("--tls-cert"));
  EXPECT_THAT(load(key, key, ""), IsInvalid("--tls-cert", "no PEM certificate"));
  EXPECT_THAT(load(cert, cert, ""), IsInvalid("--tls-key", "no PEM private key"));
  EXPECT_THAT(load(cert, stranger_.key_file, ""), IsInvalid("--tls-key", "is not the key"));
  EXPECT_THAT(load(cert, key, key), IsInvalid("--tls-client-ca", "no PEM certificate"));
}

// LoadSecurity only reads these addresses. Nothing listens on them.
TEST_F(Tls, BeyondLoopbackNeedsCredentialsOrTheFlag) {
  for (const char* local : {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "localhost:1", "unix:/a"}) {
    EXPECT_THAT(Must(server::LoadSecurity({.listen = {local}})).warnings, IsEmpty()) << local;
  }
  const std::string tokens = server_.scratch.Write("tokens", "own");
  for (const char* open : {"0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1.example:1",
                           "localhost.example:1", "dns:///0.0.0.0:1"}) {
    options_.listen = {"127.0.0.1:1", open};
    options_.tls_client_ca.clear();
    EXPECT_THAT(server::LoadSecurity(options_).status(),
                IsInvalid(open, "--allow-unauthenticated"));
    options_.tls_client_ca = client_.certificate_file;
    EXPECT_THAT(Must(server::LoadSecurity(options_)).warnings, IsEmpty());
    EXPECT_THAT(Must(server::LoadSecurity({.listen = {open}, .token_file = tokens})).warnings,
                ElementsAre(HasSubstr("without TLS")));
    EXPECT_THAT(
        Must(server::LoadSecurity({.listen = {open}, .allow_unauthenticated = true})).warnings,
        ElementsAre(HasSubstr("may change weights")));
  }
}

}  // namespace
}  // namespace blockgemm::test
