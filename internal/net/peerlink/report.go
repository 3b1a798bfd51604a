package peerlink

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"time"
)

const (
	reportPeriod     = 10 * time.Second
	reportsPerPeriod = 16
)

// An untrustedError is our own verdict on a peer's credentials.
type untrustedError struct{ error }

func (e *untrustedError) Unwrap() error { return e.error }

// Report logs a handshake that either side refused, and returns err with the
// explanation. It leaves other failures, such as a peer that is down, unlogged.
func (e *Endpoint) Report(peer string, err error) error {
	if untrusted, ok := errors.AsType[*untrustedError](err); ok {
		e.reports.warn("refused a peer", peer, untrusted)
		return untrusted
	}
	// crypto/tls exports no type for the alerts it receives over TCP.
	switch text := err.Error(); {
	case strings.Contains(text, "tls: bad certificate"):
		err = fmt.Errorf("the peer does not trust this host's cluster key or certificate: %w", err)
		e.reports.warn("refused by a peer", peer, err)
	case strings.Contains(text, "tls: "), errors.Is(err, ErrBusy):
		e.reports.warn("handshake failed", peer, err)
	}
	return err
}

// ReportAccept logs a listener's failure, unless the endpoint has ended.
func (e *Endpoint) ReportAccept(err error) {
	const message = "cannot accept peers"
	if e.Life.Err() == nil && e.reports.admit(report{message: message}) {
		e.reports.log.Warn(message, "error", err)
	}
}

// A reporter logs each message once per machine and period, and only so many
// in all, so that peers which keep redialling cannot flood the log.
type reporter struct {
	log *slog.Logger

	mu    sync.Mutex
	since time.Time
	seen  map[report]bool
}

type report struct{ message, machine string }

func (r *reporter) warn(message, peer string, err error) {
	// The port is left out because each TCP dial comes from a new one.
	machine, _, _ := net.SplitHostPort(peer)
	if r.admit(report{message, machine}) {
		r.log.Warn(message, "peer", peer, "error", err)
	}
}

func (r *reporter) admit(key report) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) >= reportPeriod {
		r.since, r.seen = time.Now(), map[report]bool{}
	}
	if r.seen[key] || len(r.seen) == reportsPerPeriod {
		return false
	}
	r.seen[key] = true
	return true
}
