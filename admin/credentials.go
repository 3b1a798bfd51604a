package admin

import (
	"cmp"
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/transport/identity"
)

// credentials describes the cluster keys and the certificates that are now in use.
func (s *Server) credentials() (keys []string, certificates []*pb.CertificateExpiry) {
	var peer identity.Summary
	if s.cfg.Identity != nil {
		peer = s.cfg.Identity.Summary()
	}
	add := func(use string, expires time.Time) {
		if !expires.IsZero() {
			certificates = append(certificates, &pb.CertificateExpiry{Use: use, Expires: expires.Unix()})
		}
	}
	add("api", s.policy.CertificateExpiry())
	add("peer", peer.Expires)
	add("peer-ca", peer.AuthorityExpires)
	return peer.Keys, certificates
}

// meterAccess adds the metrics of credentials and of refused requests.
func (s *Server) meterAccess(provider metric.MeterProvider) error {
	if provider == nil {
		return nil
	}
	meter := provider.Meter("github.com/rafthost/raft-host/admin")
	expiry, expiryErr := meter.Int64ObservableGauge("raft_host.certificate.expiry_timestamp", metric.WithUnit("s"),
		metric.WithDescription("When a certificate that is in use expires, in Unix time."))
	loaded, loadedErr := meter.Int64ObservableGauge("raft_host.cluster_key.loaded",
		metric.WithDescription("One for each cluster key that the host trusts."))
	refusals, refusalsErr := meter.Int64ObservableCounter("raft_host.access.refusals",
		metric.WithDescription("Requests that were refused because of their token."))
	if err := cmp.Or(expiryErr, loadedErr, refusalsErr); err != nil {
		return err
	}
	_, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		keys, certificates := s.credentials()
		for _, c := range certificates {
			o.ObserveInt64(expiry, c.GetExpires(), metric.WithAttributes(attribute.String("use", c.GetUse())))
		}
		for i, key := range keys {
			o.ObserveInt64(loaded, 1, metric.WithAttributes(attribute.String("fingerprint", key), attribute.Bool("presented", i == 0)))
		}
		unknown, known := s.policy.Refusals()
		o.ObserveInt64(refusals, unknown, metric.WithAttributes(attribute.String("reason", "unauthenticated")))
		o.ObserveInt64(refusals, known, metric.WithAttributes(attribute.String("reason", "denied")))
		return nil
	}, expiry, loaded, refusals)
	return err
}
