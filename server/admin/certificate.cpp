#include "server/admin/certificate.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>
#include <regex>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "server/admin/admin.h"

namespace hone::server {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;
using Extensions = std::vector<std::pair<int, std::string>>;

template <class Result>
Result check(Result result) {
  if (!result) fail(Code::kInternal, "OpenSSL: {}", ERR_error_string(ERR_get_error(), nullptr));
  return result;
}

Owned<BIO> reading(const std::string& text) {
  return {check(BIO_new_mem_buf(text.data(), static_cast<int>(text.size()))), BIO_free_all};
}

// These two give null for text that is not one.
Owned<X509> read_certificate(const std::string& pem) {
  return {PEM_read_bio_X509(reading(pem).get(), nullptr, nullptr, nullptr), X509_free};
}

Owned<EVP_PKEY> read_key(const std::string& pem) {
  std::string no_password;
  return {PEM_read_bio_PrivateKey(reading(pem).get(), nullptr, nullptr, no_password.data()),
          EVP_PKEY_free};
}

template <class Write>
std::string to_pem(const Write& write) {
  const Owned<BIO> out(check(BIO_new(BIO_s_mem())), BIO_free_all);
  check(write(out.get()));
  char* data = nullptr;
  const long size = BIO_get_mem_data(out.get(), &data);
  return {data, data + size};
}

// Without an issuer, it signs itself.
KeyPair issue(const std::string& name, const Extensions& extensions, int days,
              const KeyPair* issuer) {
  const Owned<EVP_PKEY> key(check(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")),
                            EVP_PKEY_free);
  const Owned<X509> owner(check(X509_new()), X509_free);
  X509* certificate = owner.get();
  const Owned<X509> parent = read_certificate(issuer ? issuer->certificate : "");
  const Owned<EVP_PKEY> parent_key = read_key(issuer ? issuer->key : "");
  X509* signer = issuer ? parent.get() : certificate;

  check(X509_set_version(certificate, X509_VERSION_3));
  check(ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate),
                                std::stoull(random_id().substr(0, 15), nullptr, 16) + 1));
  // A day early, for machines whose clocks are behind.
  check(X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr));
  check(X509_time_adj_ex(X509_getm_notAfter(certificate), days, 0, nullptr));
  check(X509_set_pubkey(certificate, key.get()));
  check(X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                   reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                   0));
  check(X509_set_issuer_name(certificate, X509_get_subject_name(signer)));

  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer, certificate, nullptr, nullptr, 0);
  for (const auto& [kind, value] : extensions) {
    const Owned<X509_EXTENSION> extension(
        check(X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str())), X509_EXTENSION_free);
    check(X509_add_ext(certificate, extension.get(), -1));
  }
  check(X509_sign(certificate, issuer ? parent_key.get() : key.get(), EVP_sha256()));
  return {to_pem([&](BIO* out) { return PEM_write_bio_X509(out, certificate); }),
          to_pem([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

std::string alternative_name(const std::string& host) {
  static const std::regex kName(R"((\*\.)?[\w.-]+)");
  in6_addr address{};
  if (::inet_pton(AF_INET, host.c_str(), &address) == 1 ||
      ::inet_pton(AF_INET6, host.c_str(), &address) == 1) {
    return "IP:" + host;
  }
  if (!std::regex_match(host, kName))
    refuse("--host: '{}' is not a name or an IP address without a port", host);
  return "DNS:" + host;
}

}  // namespace

KeyPair make_authority(int days) {
  return issue("Hone authority " + random_id().substr(0, 8),
               {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                {NID_key_usage, "critical,keyCertSign,cRLSign"},
                {NID_subject_key_identifier, "hash"}},
               days, nullptr);
}

KeyPair make_certificate(const KeyPair& authority, const std::string& name,
                         const std::vector<std::string>& hosts, int days) {
  Extensions extensions = {{NID_basic_constraints, "critical,CA:FALSE"},
                           {NID_key_usage, "critical,digitalSignature"},
                           {NID_ext_key_usage, hosts.empty() ? "clientAuth" : "serverAuth"},
                           {NID_authority_key_identifier, "keyid"}};
  std::vector<std::string> names;
  std::ranges::transform(hosts, std::back_inserter(names), alternative_name);
  if (!names.empty())
    extensions.emplace_back(NID_subject_alt_name, fmt::to_string(fmt::join(names, ",")));
  return issue(name, extensions, days, &authority);
}

void check_key_pair(const rpc::Credentials& credentials) {
  const Owned<X509> certificate = read_certificate(credentials.certificate);
  const Owned<EVP_PKEY> key = read_key(credentials.key);
  if (!certificate) refuse("--credentials: tls.crt is not a certificate in PEM");
  if (!key) refuse("--credentials: tls.key is not a key in PEM without a password");
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    refuse("--credentials: tls.key is not the key of tls.crt");
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    refuse("--credentials: tls.crt has expired");
  }
}

}  // namespace hone::server
