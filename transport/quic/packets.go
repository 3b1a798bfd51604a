package quic

import (
	"context"
	"errors"

	quicgo "github.com/quic-go/quic-go"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
)

// packetCounters show the loss that retransmission hides from a stream's user.
type packetCounters struct{ sent, lost metric.Int64Counter }

func newPacketCounters(provider metric.MeterProvider) (*packetCounters, error) {
	if provider == nil {
		provider = noop.NewMeterProvider()
	}
	meter := provider.Meter("github.com/rafthost/raft-host/transport/quic")
	sent, errSent := meter.Int64Counter("raft_host.quic.packets.sent", metric.WithDescription("Packets sent to an address."))
	lost, errLost := meter.Int64Counter("raft_host.quic.packets.lost", metric.WithDescription("Packets to an address that QUIC declared lost."))
	return &packetCounters{sent, lost}, errors.Join(errSent, errLost)
}

// add counts what a connection has done beyond counted, and brings that up to date.
func (p *packetCounters) add(c *quicgo.Conn, counted *quicgo.ConnectionStats) {
	now := c.ConnectionStats()
	// The connection's count falls when a lost packet turns up, and a counter cannot.
	now.PacketsLost = max(now.PacketsLost, counted.PacketsLost)
	to := metric.WithAttributes(attribute.String("address", c.RemoteAddr().String()))
	p.sent.Add(context.Background(), int64(now.PacketsSent-counted.PacketsSent), to)
	p.lost.Add(context.Background(), int64(now.PacketsLost-counted.PacketsLost), to)
	*counted = now
}
