package access

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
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

// A Policy is the access rules that all of a host's listeners share.
type Policy struct {
	cfg    Config
	tokens *watched[tokenSet]
	audit  *auditLog
	cert   *watched[tls.Certificate]
}

// Load reads the files that cfg names.
func Load(cfg Config, log *slog.Logger) (*Policy, error) {
	p := &Policy{cfg: cfg, audit: newAuditLog(log)}
	var err error
	if (cfg.CertFile == "") != (cfg.KeyFile == "") {
		return nil, errors.New("a certificate and its key go together")
	}
	if cfg.CertFile != "" {
		p.cert, err = watch(log, func(pem []string) (*tls.Certificate, error) {
			cert, err := tls.X509KeyPair([]byte(pem[0]), []byte(pem[1]))
			return &cert, err
		}, cfg.CertFile, cfg.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("API certificate %s: %w", cfg.CertFile, err)
		}
	}
	if cfg.TokensFile != "" {
		p.tokens, err = watch(log, func(text []string) (*tokenSet, error) {
			tokens, doubtful, err := parseTokens(text[0])
			switch {
			case doubtful > 0:
				log.Warn("a token begins with name= or prefix=: if the real one is missing, anyone can guess this", "file", cfg.TokensFile, "line", doubtful)
			case err == nil && len(tokens) == 0: // as a file is for a moment, when it is rewritten in place
				return nil, errors.New(`no tokens: write one a line, as "ROLE TOKEN"; to refuse every client, leave one token that none has`)
			}
			return &tokens, err
		}, cfg.TokensFile)
		if err != nil {
			return nil, fmt.Errorf("tokens %s: %w", cfg.TokensFile, err)
		}
	}
	return p, nil
}

// Reload reads the files again now, and logs what came of it.
func (p *Policy) Reload() {
	if p.cert != nil {
		p.cert.reload()
	}
	if p.tokens != nil {
		p.tokens.reload()
	}
}

// CertificateExpiry returns when the first certificate of the chain now in use expires,
// or zero when TLS is off.
func (p *Policy) CertificateExpiry() (first time.Time) {
	if p.cert == nil {
		return first
	}
	for _, der := range p.cert.get().Certificate {
		if c, err := x509.ParseCertificate(der); err == nil && (first.IsZero() || c.NotAfter.Before(first)) {
			first = c.NotAfter
		}
	}
	return first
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
		return nil, fmt.Errorf("%s is not a loopback address: give --api-cert, --api-key and --api-tokens, or --insecure to let in anyone who can reach it; "+
			"in a program, set those fields of admin.Access", addr)
	}
	return net.ListenTCP("tcp", at)
}
