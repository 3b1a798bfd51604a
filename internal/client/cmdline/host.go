package cmdline

import (
	"net"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/transport/identity"
)

// HostFlags are the flags of every program's serve command.
type HostFlags struct {
	Zone, Listen      string
	API, APIAdvertise string
	// Access can be assigned to the type of that name in package admin.
	Access struct {
		CertFile, KeyFile, TokensFile string
		Insecure                      bool
		HostNames                     []string
	}

	host      *host.Config
	bootstrap []string
}

// AddHostFlags adds the flags that name a host and give its addresses and credentials.
// Some of them set fields of h.
func AddHostFlags(cmd *cobra.Command, h *host.Config) *HostFlags {
	f := &HostFlags{host: h}
	flags, access := cmd.Flags(), &f.Access
	flags.StringVar(&h.Name, "name", "", "this host's `NAME`")
	flags.StringVar(&h.Dir, "dir", "", "data directory `DIR`")
	flags.StringVar(&f.Zone, "zone", "", "failure `ZONE`, such as a rack")
	flags.StringVar(&f.Listen, "listen", "127.0.0.1:7600", "`ADDR` for other hosts")
	flags.StringVar(&h.Advertise, "advertise", "", "`ADDR` that other hosts dial, if not the one in --bootstrap or --listen")
	flags.StringSliceVar(&f.bootstrap, "bootstrap", nil, "found a cluster of these hosts, as `NAME=ADDR,...`, the same on each")
	flags.StringSliceVar(&h.Join, "join", nil, "join through these peer `ADDRS`")
	flags.String("key-file", "", "cluster key `FILE`, from the command keygen")
	flags.String("peer-ca", "", "in place of a cluster key: PEM `FILE` of the authorities that sign hosts")
	flags.String("peer-cert", "", "this host's certificate `FILE`, with NAME as a DNS name")
	flags.String("peer-key", "", "private key `FILE` of --peer-cert")
	flags.StringVar(&f.API, "api", remote.DefaultEndpoint, "`ADDR` for clients")
	flags.StringVar(&f.APIAdvertise, "api-advertise", "", "`ADDR` that clients dial, if not --api")
	flags.StringVar(&access.CertFile, "api-cert", "", "serve clients over TLS with this certificate `FILE`")
	flags.StringVar(&access.KeyFile, "api-key", "", "private key `FILE` of --api-cert")
	flags.StringVar(&access.TokensFile, "api-tokens", "", "require a bearer token from this `FILE` of \"ROLE TOKEN [name=NAME] [prefix=PREFIX]...\" lines")
	flags.StringSliceVar(&access.HostNames, "api-names", nil, "more DNS `NAMES` by which clients without tokens reach this host")
	flags.BoolVar(&access.Insecure, "insecure", false, "serve clients off loopback without TLS or tokens")
	Require(cmd, "name", "dir")
	cmd.MarkFlagsOneRequired("key-file", "peer-ca")
	cmd.MarkFlagsMutuallyExclusive("key-file", "peer-ca")
	cmd.MarkFlagsRequiredTogether("peer-ca", "peer-cert", "peer-key")
	cmd.MarkFlagsRequiredTogether("api-cert", "api-key")
	return f
}

// Check checks the form of the host's name and addresses, and of more addresses that may
// be empty. It sets the host's founders. Any error is a [UsageError].
func (f *HostFlags) Check(optional ...string) error {
	h := f.host
	if h.Name == "" || h.Dir == "" {
		return Usagef("--name and --dir cannot be empty")
	}
	addrs := []string{f.Listen, f.API}
	for _, addr := range slices.Concat([]string{h.Advertise, f.APIAdvertise}, optional) {
		if addr != "" {
			addrs = append(addrs, addr)
		}
	}
	for i, addr := range h.Join {
		h.Join[i] = strings.TrimSpace(addr)
	}
	for _, founder := range f.bootstrap {
		name, addr, ok := strings.Cut(founder, "=")
		name, addr = strings.TrimSpace(name), strings.TrimSpace(addr)
		if !ok || name == "" {
			return Usagef("--bootstrap: %q is not NAME=ADDR", founder)
		}
		if h.Founders[name] != "" {
			return Usagef("--bootstrap names %q twice", name)
		}
		if h.Founders == nil {
			h.Founders = map[string]string{}
		}
		h.Founders[name], addrs = addr, append(addrs, addr)
	}
	for _, addr := range append(addrs, h.Join...) {
		if _, port, err := net.SplitHostPort(addr); err != nil || port == "" {
			return Usagef("the address %q is not HOST:PORT", addr)
		}
	}
	return nil
}

// LoadIdentity reads the credentials that the flags of [AddHostFlags] name.
func LoadIdentity(cmd *cobra.Command) (*identity.Identity, error) {
	file := func(flag string) string { return cmd.Flag(flag).Value.String() }
	if file("peer-ca") != "" {
		return identity.FromCertFiles(file("peer-ca"), file("peer-cert"), file("peer-key"))
	}
	return identity.FromKeyFile(file("key-file"))
}

// KeygenCommand returns the command that writes a cluster key.
func KeygenCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen FILE",
		Short: "Write a new cluster key; never overwrites",
		Args:  cobra.ExactArgs(1),
		RunE:  func(_ *cobra.Command, args []string) error { return identity.CreateKeyFile(args[0]) },
	}
}
