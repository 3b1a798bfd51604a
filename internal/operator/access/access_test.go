package access

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"math/big"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

const readToken, adminToken = "read-0123456789abcdef", "admin-0123456789abcdef"

func writeFile(t *testing.T, text string) string {
	file := filepath.Join(t.TempDir(), "tokens")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func load(t *testing.T, cfg Config) *Policy {
	p, err := Load(cfg, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestTokenFileAsPeopleSaveIt(t *testing.T) {
	p := load(t, Config{TokensFile: writeFile(t, "\uFEFF# ours\r\n\r\n  READ\t"+readToken+" # grafana\r\n\uFEFFAdmin "+adminToken)})
	for token, want := range map[string]Role{readToken: Read, adminToken: Admin, "": None, strings.ToUpper(readToken): None} {
		if got := p.Caller(token, "").Role(); got != want {
			t.Errorf("%q has the role %v, want %v", token, got, want)
		}
	}
}

func TestBadTokenFilesAreRefusedWithoutQuotingThem(t *testing.T) {
	for text, want := range map[string]string{
		"# nothing\n":                                  "no tokens",
		"\n" + readToken:                               "line 2: want two words",
		readToken + " read":                            "line 1: the first word",
		strings.Repeat("#", maxFileBytes+1):            "over the limit",
		"read " + strings.Repeat("x", maxTokenChars+1): "16 to 1024",
		"read short":                                   "16 to 1024",
		`read "` + readToken + `"`:                     "without quotes",
		"read " + readToken + "\nadmin " + readToken:   "line 2: this token already has the role read",
	} {
		_, err := Load(Config{TokensFile: writeFile(t, text)}, slog.New(slog.DiscardHandler))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), readToken) {
			t.Errorf("%.99q: got %v, want %q", text, err, want)
		}
	}
}

func TestTokensFollowTheirFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		file := writeFile(t, "read "+readToken)
		p := load(t, Config{TokensFile: file})
		for _, step := range []struct {
			text string
			want Role
		}{
			{"half an edit", Read},
			{"admin " + adminToken, None},
			{"write " + readToken, Write},
			{"admin " + readToken, Admin}, // of the same size
			{"", Admin},                   // a rewrite in place has begun
			{"# Do not edit.\n", Admin},
			{"read " + readToken, Read},
			{"#ead " + readToken + "\nadmin " + adminToken, None},
		} {
			rewrite(t, file, step.text)
			time.Sleep(recheckEvery)
			if got := p.Caller(readToken, "").Role(); got != step.want {
				t.Errorf("after %q the token has the role %v, want %v", step.text, got, step.want)
			}
		}
	})
}

// rewrite gives a file the same time whenever it is called, as a reproducible build does.
func rewrite(t *testing.T, file, text string) {
	if err := errors.Join(os.WriteFile(file, []byte(text), 0o600), os.Chtimes(file, time.Unix(1, 0), time.Unix(1, 0))); err != nil {
		t.Fatal(err)
	}
}

func TestACertificateOfTheSameSizeAndTimeIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := Config{CertFile: writeFile(t, ""), KeyFile: writeFile(t, "")}
		renew := func() (der []byte) {
			public, private, _ := ed25519.GenerateKey(nil)
			template := &x509.Certificate{SerialNumber: big.NewInt(1)}
			der, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
			key, keyErr := x509.MarshalPKCS8PrivateKey(private)
			if err := errors.Join(certErr, keyErr); err != nil {
				t.Fatal(err)
			}
			rewrite(t, cfg.CertFile, "\uFEFF"+string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})))
			rewrite(t, cfg.KeyFile, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
			return der
		}
		renew()
		p := load(t, cfg)
		for how, look := range map[string]func(){"a second": func() { time.Sleep(recheckEvery) }, "Reload": p.Reload} {
			want := renew()
			look()
			if got, _ := p.TLS().GetCertificate(nil); !bytes.Equal(got.Certificate[0], want) {
				t.Errorf("after %s, the old certificate is still served", how)
			}
		}
	})
}

func TestTokensFromAPipeAreReadOnce(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil || runtime.GOOS != "linux" {
		t.Skip("it needs /dev/fd")
	}
	defer r.Close()
	fmt.Fprintln(w, "read", readToken)
	w.Close()
	p := load(t, Config{TokensFile: fmt.Sprint("/dev/fd/", r.Fd())})
	if p.Reload(); p.Caller(readToken, "").Role() != Read {
		t.Error("the drained pipe was taken for an empty file")
	}
}

func TestListenerOffLoopbackNeedsTLSAndTokens(t *testing.T) {
	for _, cfg := range []Config{{}, {TokensFile: writeFile(t, "read "+readToken)}} {
		for _, addr := range []string{":0", "0.0.0.0:0", "[::]:0"} {
			if l, err := load(t, cfg).Listen(addr); err == nil {
				_ = l.Close()
				t.Errorf("%s was opened", addr)
			} else if !strings.Contains(err.Error(), "--insecure") {
				t.Errorf("%s: %v", addr, err)
			}
		}
	}
}

func TestGuard(t *testing.T) {
	open := load(t, Config{HostNames: []string{"db.test"}})
	locked := load(t, Config{TokensFile: writeFile(t, "read "+readToken)})
	for _, c := range []struct {
		policy  *Policy
		host    string
		headers []string
		want    int
	}{
		{open, "127.0.0.1:7400", nil, 200},
		{open, "[::1]:7400", nil, 200},
		{open, "LOCALHOST:7400", []string{"Origin", "http://localhost:7400"}, 200},
		{open, "db.test", nil, 200},
		{open, "127.0.0.1:7400", []string{"Sec-Fetch-Site", "cross-site", "Sec-Fetch-Dest", "document"}, 200},
		{open, "rebound.test:7400", []string{"Origin", "http://rebound.test:7400"}, 403},
		{open, "127.0.0.1:7400", []string{"Origin", "http://127.0.0.1:8080"}, 403},
		{open, "127.0.0.1:7400", []string{"Origin", "null"}, 403},
		{open, "127.0.0.1:7400", []string{"Sec-Fetch-Site", "cross-site", "Sec-Fetch-Dest", "image"}, 403},
		{locked, "127.0.0.1:7400", nil, 401},
		{locked, "127.0.0.1:7400", []string{"Authorization", "Bearer " + adminToken}, 401},
		{locked, "any.test", []string{"Authorization", "bearer " + readToken}, 200},
		{locked, "any.test", []string{"Authorization", "Bearer " + readToken, "Origin", "https://other.test"}, 403},
	} {
		r, w := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		r.Host = c.host
		for i := 0; i < len(c.headers); i += 2 {
			r.Header.Set(c.headers[i], c.headers[i+1])
		}
		Require(Read, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(w, r.WithContext(c.policy.Identify(r)))
		if w.Code != c.want {
			t.Errorf("%s %q: status %d, want %d", c.host, c.headers, w.Code, c.want)
		}
	}
}
