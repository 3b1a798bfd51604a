package commands

import (
	"context"
	"flag"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

// Main is the whole main function of a service. It gives the program the commands
// [Serve], keygen and [All], carries out the command line, and exits with the status
// that [Run] describes. Flags declared with package flag become flags of serve, and
// must not have the name of one of its own.
//
// An interrupt or SIGTERM ends the context that run gets, and a second one ends the process.
func Main(run func(ctx context.Context, node cluster.Config, cfg admin.Config) error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	serve := Serve(run)
	flag.VisitAll(serve.Flags().AddGoFlag)
	members := append(All(), serve, cmdline.KeygenCommand())
	os.Exit(execute(ctx, filepath.Base(os.Args[0]), "Run and operate a cluster", members, os.Args[1:], os.Stdout, os.Stderr))
}

// Serve returns the command that runs one host. It has the flags of "raft-host serve" for
// a host's name, directory, addresses, credentials and access, and calls run with the
// configurations that they give. That function adds the application's kinds and any other
// settings, and calls [admin.Run]. The transport in node is open, and is closed at the
// latest when run returns.
func Serve(run func(ctx context.Context, node cluster.Config, cfg admin.Config) error) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve --name NAME --dir DIR --key-file FILE",
		Short: "Run one host",
		Long: `Run one host.

On an empty DIR, --bootstrap founds a cluster with other hosts and --join enters
one; with neither, the host founds a cluster alone.`,
		Args:    cobra.NoArgs,
		PreRunE: func(cmd *cobra.Command, _ []string) error { return cmdline.ApplyEnvironment(cmd) },
	}
	var node cluster.Config
	f := cmdline.AddHostFlags(cmd, &node.Host)
	protocol := cmd.Flags().String("transport", "quic", "how hosts talk to each other: quic or tcp")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := f.Check(); err != nil {
			return err
		}
		id, err := cmdline.LoadIdentity(cmd)
		if err != nil {
			return err
		}
		switch *protocol {
		case "quic":
			node.Host.Transport, err = quic.Listen(f.Listen, id)
		case "tcp":
			node.Host.Transport, err = tcp.Listen(f.Listen, id)
		default:
			err = cmdline.Usagef("--transport must be quic or tcp, not %q", *protocol)
		}
		if err != nil {
			return err
		}
		defer node.Host.Transport.Close() // run may fail before a host has taken it over
		node.Host.Labels = map[string]string{cluster.ZoneLabel: f.Zone}
		return run(cmd.Context(), node, admin.Config{Addr: f.API, Advertise: f.APIAdvertise, Access: f.Access, Identity: id})
	}
	return cmd
}
