package access

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"
)

// Config names the files and choices from which a [Policy] is made.
type Config struct {
	// CertFile and KeyFile turn TLS on. They are read again when they change.
	CertFile, KeyFile string
	// TokensFile turns tokens on. It is read again when it changes.
	TokensFile string
	// Insecure allows a listener off loopback without TLS or tokens.
	Insecure bool
	// HostNames are the DNS names, beside localhost, by which a listener
	// without tokens may be reached.
	HostNames []string
}

// A Policy is the access rules that all of a daemon's listeners share.
type Policy struct {
	cfg    Config
	tokens *watched[Tokens]
	cert   *watched[tls.Certificate]
}

// Load reads the files that cfg names.
func Load(cfg Config, log *slog.Logger) (*Policy, error) {
	p := &Policy{cfg: cfg}
	var err error
	if (cfg.CertFile == "") != (cfg.KeyFile == "") {
		return nil, errors.New("--api-cert and --api-key go together")
	}
	if cfg.CertFile != "" {
		p.cert, err = watch(log, func() (*tls.Certificate, error) {
			cert, err := tls.LoadX509KeyPair(cfg.CertFile, cfg.KeyFile)
			return &cert, err
		}, cfg.CertFile, cfg.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("API certificate %s: %w", cfg.CertFile, err)
		}
	}
	if cfg.TokensFile != "" {
		p.tokens, err = watch(log, func() (*Tokens, error) { return readTokens(cfg.TokensFile) }, cfg.TokensFile)
		if err != nil {
			return nil, fmt.Errorf("tokens %s: %w", cfg.TokensFile, err)
		}
	}
	return p, nil
}

// Tokens returns the tokens now in force, or nil when none are asked for.
func (p *Policy) Tokens() *Tokens {
	if p.tokens == nil {
		return nil
	}
	return p.tokens.get()
}

// TLS returns a new server configuration, or nil when TLS is off.
func (p *Policy) TLS() *tls.Config {
	if p.cert == nil {
		return nil
	}
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return p.cert.get(), nil },
	}
}

// Listen opens a plain TCP listener. It refuses an address off loopback unless
// both TLS and tokens are on, or the policy is insecure.
func (p *Policy) Listen(addr string) (net.Listener, error) {
	// Binding what was resolved means that the check and the socket agree.
	at, err := net.ResolveTCPAddr("tcp", addr)
	if err != nil {
		return nil, err
	}
	if !at.IP.IsLoopback() && !p.cfg.Insecure && (p.cert == nil || p.tokens == nil) {
		return nil, fmt.Errorf("%s is not a loopback address: give --api-cert, --api-key and --api-tokens, or --insecure to let in anyone who can reach it", addr)
	}
	return net.ListenTCP("tcp", at)
}

// recheckEvery bounds how often requests cause a look at the files.
const recheckEvery = time.Second

// A watched value is loaded from files, and again once they have changed. A
// bad edit leaves the last good value in force.
type watched[T any] struct {
	log   *slog.Logger
	load  func() (*T, error)
	files []string

	mu      sync.Mutex
	value   *T
	stamp   string
	checked time.Time
}

func watch[T any](log *slog.Logger, load func() (*T, error), files ...string) (w *watched[T], err error) {
	w = &watched[T]{log: log, load: load, files: files, stamp: stampOf(files), checked: time.Now()}
	w.value, err = load()
	return w, err
}

func (w *watched[T]) get() *T {
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.checked) < recheckEvery {
		return w.value
	}
	w.checked = time.Now()
	stamp := stampOf(w.files)
	if stamp == w.stamp {
		return w.value
	}
	w.stamp = stamp
	value, err := w.load()
	if err != nil {
		w.log.Warn("keeping the earlier contents of a changed file", "file", w.files[0], "error", err)
		return w.value
	}
	w.log.Info("reloaded", "file", w.files[0])
	w.value = value
	return value
}

func stampOf(files []string) string {
	var stamp []byte
	for _, file := range files {
		if info, err := os.Stat(file); err == nil {
			stamp = fmt.Append(stamp, info.ModTime().UnixNano(), info.Size(), ";")
		}
	}
	return string(stamp)
}
