package identity

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
)

// FromCertFiles returns an identity that presents a certificate and trusts
// the authorities in caFile, and follows changes to all three PEM files.
// certFile may hold intermediates after the host's own certificate.
//
// A host's certificate must list the host's name (not its address) as a DNS
// name, and allow both server and client authentication.
func FromCertFiles(caFile, certFile, keyFile string) (*Identity, error) {
	return fromFiles(func(contents [][]byte) (*credentials, error) {
		roots := x509.NewCertPool()
		if !roots.AppendCertsFromPEM(contents[0]) {
			return nil, fmt.Errorf("CA file %s holds no PEM certificate", caFile)
		}
		certificate, err := tls.X509KeyPair(contents[1], contents[2])
		if err != nil {
			return nil, fmt.Errorf("certificate %s with key %s: %w", certFile, keyFile, err)
		}
		return &credentials{
			certificate: certificate,
			secret:      contents[2],
			trust:       func(chain []*x509.Certificate) error { return trustChain(roots, chain) },
			bindsNames:  true,
			summary:     summarize(certificate.Certificate, contents[0]),
		}, nil
	}, caFile, certFile, keyFile)
}

// summarize ignores the authorities that did not sign the chain, since a file may keep some
// that have expired. If none did, it takes the one that lasts longest.
func summarize(chain [][]byte, authorities []byte) (s Summary) {
	var top *x509.Certificate
	for _, der := range chain {
		if c, err := x509.ParseCertificate(der); err == nil {
			if top = c; s.Expires.IsZero() || c.NotAfter.Before(s.Expires) {
				s.Expires = c.NotAfter
			}
		}
	}
	signerFound := false
	for block, rest := pem.Decode(authorities); block != nil; block, rest = pem.Decode(rest) {
		ca, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			continue
		}
		signed := top != nil && top.CheckSignatureFrom(ca) == nil
		if signed && !signerFound || signed == signerFound && ca.NotAfter.After(s.AuthorityExpires) {
			s.AuthorityExpires, signerFound = ca.NotAfter, signed
		}
	}
	return s
}

func trustChain(roots *x509.CertPool, chain []*x509.Certificate) error {
	if chain[0].Subject.CommonName == keySubject {
		return errors.New("the peer uses a cluster key, but this host uses a certificate authority")
	}
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, c := range chain[1:] {
		options.Intermediates.AddCert(c)
	}
	// Every host both dials and listens. Asking for both usages also keeps out
	// clients whose certificates come from the same authority.
	for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		options.KeyUsages = []x509.ExtKeyUsage{usage}
		if _, err := chain[0].Verify(options); err != nil {
			return fmt.Errorf("the peer's certificate is not trusted for server and client authentication: %w", err)
		}
	}
	return nil
}
