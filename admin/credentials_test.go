package admin_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"math/big"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/memory"
)

// tally is a state machine that counts its commands.
type tally struct{ N int }

func (c *tally) Apply(struct{}, shard.Stamp) (int, error) { c.N++; return c.N, nil }
func (c *tally) Query(struct{}) (int, error)              { return c.N, nil }

// mount opens a host, and returns a function that gets a page from it with a token.
func mount(t *testing.T, cfg admin.Config, app http.Handler) func(token, path string) *httptest.ResponseRecorder {
	peers, err := memory.NewNetwork().Listen("a")
	if err != nil {
		t.Fatal(err)
	}
	kind := shard.InMemory("tally", &tally{})
	node := cluster.Config{
		Host:  host.Config{Name: "a", Dir: t.TempDir(), Transport: peers, Logger: slog.New(slog.DiscardHandler)},
		Named: map[string]shard.Factory{kind.Name(): kind.Open},
	}
	s, err := admin.New(&node.Host, cfg)
	if err != nil {
		t.Fatal(err)
	}
	c, err := cluster.Open(node)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close(); c.Close() })
	handler, err := s.Handler(c, app)
	if err != nil {
		t.Fatal(err)
	}
	return func(token, path string) *httptest.ResponseRecorder {
		r, w := httptest.NewRequest(http.MethodGet, "http://localhost"+path, nil), httptest.NewRecorder()
		r.Header.Set("Authorization", "Bearer "+token)
		handler.ServeHTTP(w, r)
		return w
	}
}

func save(t *testing.T, contents string) string {
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, []byte(contents), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func TestAnApplicationsRoutesHonourPrefixesOrRefuseThem(t *testing.T) {
	const suffix = "-0123456789abcdef"
	mux := http.NewServeMux()
	mux.Handle("/all", admin.Require(admin.Read, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
	mux.Handle("/none", admin.Require(admin.None, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
	mux.HandleFunc("/role", func(w http.ResponseWriter, r *http.Request) {
		if admin.RoleOf(r.Context()) == admin.None {
			w.WriteHeader(http.StatusForbidden)
		}
	})
	mux.Handle("/rooms/{name}", admin.RequireToken(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !admin.CallerOf(r.Context()).Allows(admin.Read, []byte(r.PathValue("name"))) {
			w.WriteHeader(http.StatusForbidden)
		}
	})))
	tokens := save(t, fmt.Sprintf("monitor monitor%s\nread reader%[1]s\nwrite shop%[1]s prefix=shop-", suffix))
	get := mount(t, admin.Config{Access: admin.Access{TokensFile: tokens}}, mux)
	for token, want := range map[string]string{
		"reader": "[200 200 200 200 200 200]", "shop": "[403 403 200 403 200 200]", "monitor": "[403 403 403 403 200 200]", "other": "[401 403 401 401 401 401]",
	} {
		var got []int
		for _, path := range []string{"/all", "/role", "/rooms/shop-1", "/rooms/bank-1", "/metrics", "/none"} {
			got = append(got, get(token+suffix, path).Code)
		}
		if fmt.Sprint(got) != want {
			t.Errorf("%s: got %v, want %s", token, got, want)
		}
	}
}

type certificate struct {
	*x509.Certificate
	key             ed25519.PrivateKey
	certPEM, keyPEM string
}

// issue makes an authority if it is given no signer.
func issue(t *testing.T, signer *certificate, expires int64) *certificate {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(expires), Subject: pkix.Name{CommonName: fmt.Sprint(expires)}, NotAfter: time.Unix(expires, 0),
		IsCA: signer == nil, BasicConstraintsValid: true,
	}
	if signer == nil {
		signer = &certificate{Certificate: template, key: private}
	}
	der, createErr := x509.CreateCertificate(rand.Reader, template, signer.Certificate, public, signer.key)
	parsed, parseErr := x509.ParseCertificate(der)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	if err := errors.Join(createErr, parseErr, keyErr); err != nil {
		t.Fatal(err)
	}
	encode := func(kind string, b []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: b}))
	}
	return &certificate{parsed, private, encode("CERTIFICATE", der), encode("PRIVATE KEY", key)}
}

func TestMetricsSayWhenTheCertificatesInUseExpire(t *testing.T) {
	ca := issue(t, nil, 3000)
	api, peer := issue(t, ca, 1000), issue(t, ca, 2000)
	certFile, keyFile := save(t, peer.certPEM), save(t, peer.keyPEM)
	id, err := identity.FromCertFiles(save(t, issue(t, nil, 10).certPEM+ca.certPEM+issue(t, nil, 9000).certPEM), certFile, keyFile)
	if err != nil {
		t.Fatal(err)
	}
	get := mount(t, admin.Config{Identity: id, Access: admin.Access{CertFile: save(t, api.certPEM), KeyFile: save(t, api.keyPEM)}}, nil)
	expect := func(use string, want int) {
		t.Helper()
		line := `raft_host_certificate_expiry_timestamp_seconds{use="` + use + `"} ` + strconv.Itoa(want) + "\n"
		if metrics := get("", "/metrics").Body.String(); !strings.Contains(metrics, line) {
			t.Fatalf("the metrics lack %s%s", line, metrics)
		}
	}
	expect("api", 1000)
	expect("peer", 2000)
	expect("peer-ca", 3000)
	renewed := issue(t, ca, 2500)
	if err := errors.Join(os.WriteFile(certFile, []byte(renewed.certPEM), 0o600), os.WriteFile(keyFile, []byte(renewed.keyPEM), 0o600)); err != nil {
		t.Fatal(err)
	}
	expect("peer", 2500)
}
