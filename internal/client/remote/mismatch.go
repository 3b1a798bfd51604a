package remote

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
)

// probeTimeout bounds the handshake that finds out whether a host serves TLS.
const probeTimeout = 2 * time.Second

// explain turns the failure of a request to addr into [apiconv.ErrNeedsTLS] or
// [apiconv.ErrLacksTLS], if that is its cause.
func (p *Pool) explain(ctx context.Context, addr string, err error) error {
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok && string(record.RecordHeader[:]) == "HTTP/" {
		return apiconv.ErrLacksTLS
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" || p.scheme == "https" || ctx.Err() != nil {
		return err
	}
	// A TLS server hangs up on plain HTTP/2 without a word, so it has to be asked.
	// The calls that one broken connection fails share one handshake.
	select {
	case probe := <-p.probes.DoChan(addr, func() (any, error) { return nil, probeTLS(addr) }):
		if probe.Err == nil {
			return apiconv.ErrNeedsTLS
		}
	case <-ctx.Done():
	}
	return err
}

// probeTLS returns nil if addr presents a certificate, trusted or not. It sends
// nothing but the handshake.
func probeTLS(addr string) error {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: probeTimeout}, "tcp", addr, &tls.Config{MinVersion: tls.VersionTLS12})
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return nil
	} else if err == nil {
		_ = conn.Close() // it has answered already
	}
	return err
}
